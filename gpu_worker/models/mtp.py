"""The multi-token prediction head that ships with DeepSeek V3, GLM-4 MoE and Qwen3.5.

It norms the next token's embedding and the model's final hidden state, projects the two to one
hidden state, and runs one decoder layer. The embedding and the LM head are the model's.
"""

from collections.abc import Callable

from torch import Tensor

from gpu_worker.checkpoint.draft_heads import MTPConfig
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.models.draft_head import DraftHead, JoiningLinear, PlainLayer, side_by_side


class MTPHead(DraftHead):
    def __init__(
        self,
        build: LayerBuilder,
        config: MTPConfig,
        embed: Callable[[Tensor], Tensor],
        lm_head: Callable[[Tensor], Tensor],
    ) -> None:
        layer = PlainLayer(build, config.layer_name, config.layer)
        super().__init__(build, [layer], build.norm(config.final_norm), embed, feeds_normed=True)
        self._token_norm = build.norm(config.token_norm)
        self._hidden_norm = build.norm(config.hidden_norm)
        self._projection = JoiningLinear(build, config.projection, 2)
        self._lm_head = lm_head
        build.weights.skip(config.copies)
        build.refuse_unread(f"{config.layer_name}.")

    def features(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        return states

    def logits(self, hidden: Tensor) -> Tensor:
        return self._lm_head(hidden)

    def _layer_input(
        self, embedded: Tensor, features: Tensor, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]:
        token = self._normed(embedded, self._token_norm)
        hidden = self._normed(features, self._hidden_norm)
        return self._projection(side_by_side(token, hidden), batch), None
