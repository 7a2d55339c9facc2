"""An EAGLE-3 head.

Its features are a projection of the model's residual stream at an early, a middle and a late
layer. Its first layer attends from the next token's embedding and the features side by side. Its
LM head may cover only the commonest tokens, which makes a draft cheaper.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.checkpoint.config import AttentionConfig
from gpu_worker.checkpoint.draft_heads import Eagle3Config
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.host_call import on_host
from gpu_worker.kernels.ops import FusedLinear, KVCache
from gpu_worker.layers.attention import Attention
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.embedding import LMHead
from gpu_worker.layers.mlp import MLP
from gpu_worker.layers.norm import NormedInput
from gpu_worker.models.draft_head import (
    DraftHead,
    HeadLayer,
    JoiningLinear,
    PlainLayer,
    side_by_side,
)
from octavo_core.errors import StartupError


class Eagle3Head(DraftHead):
    def __init__(
        self,
        build: LayerBuilder,
        config: Eagle3Config,
        embed: Callable[[Tensor], Tensor],
        lm_head: Callable[[Tensor], Tensor],
    ) -> None:
        """`lm_head` is the model's, and serves if the checkpoint needs none of its own."""
        decoder, count = config.decoder, len(config.aux_layers)
        layers: list[HeadLayer] = [FirstLayer(build, config.norm_before_residual)]
        layers += [
            PlainLayer(build, f"layers.{index}", decoder.layer(index))
            for index in range(1, decoder.layers)
        ]
        super().__init__(build, layers, build.norm("norm"), embed, config.norm_output)
        self._fc = JoiningLinear(build, "fc", count)
        self._fc_norms = [build.norm(f"fc_norm.{at}") for at in range(count) if config.fc_norm]
        self._input_norm = None
        if config.norm_before_fc:
            self._input_norm = build.norm("input_norm", count * self.hidden_size)
        self._vocab_size, self._token_ids = decoder.vocab_size, _draft_vocabulary(build, config)
        self._lm_head = lm_head
        if self._token_ids is not None or "lm_head.weight" in build.weights.names:
            reduced = replace(decoder, vocab_size=config.draft_vocab_size)
            self._lm_head = LMHead(replace(build, config=reduced), "lm_head")
        for prefix in ("layers.", "fc", "input_norm.", "lm_head."):
            build.refuse_unread(prefix)

    def features(self, states: Tensor, batch: ForwardBatch) -> Tensor:
        if self._input_norm is not None:
            states = self._normed(states, self._input_norm)
        if self._fc_norms:
            parts = states.chunk(len(self._fc_norms), dim=1)
            states = side_by_side(*map(self._normed, parts, self._fc_norms))
        return self._fc(states, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._lm_head(hidden)
        if self._token_ids is None:
            return logits
        return on_host(self._spread, logits, self._vocab_size)

    def _spread(self, logits: Tensor) -> Tensor:
        """Give each logit the model's token id, on which the noise and the settings depend."""
        assert self._token_ids is not None
        full = logits.new_full((len(logits), self._vocab_size), -torch.inf)
        return full.index_copy_(1, self._token_ids, logits)

    def _layer_input(
        self, embedded: Tensor, features: Tensor, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor | None]:
        return embedded, features


class FirstLayer:
    """Its `x` is the embedding, which only attention reads. The stream starts from the features."""

    def __init__(self, build: LayerBuilder, norm_before_residual: bool) -> None:
        config, name, attention = build.config, "layers.0", build.config.mixers[0]
        assert isinstance(attention, AttentionConfig)
        self.mixer = Attention(build, f"{name}.self_attn", attention, 2 * config.hidden_size)
        self._mlp = MLP(build, f"{name}.mlp", config.mlps[0])
        self._token_norm = build.norm(f"{name}.input_layernorm")
        self._hidden_norm = build.norm(f"{name}.hidden_norm")
        self._mlp_norm = build.norm(f"{name}.post_attention_layernorm")
        self._norm_before_residual = norm_before_residual
        self._ops, self._eps = build.ops, config.norm_eps

    def __call__(
        self, x: Tensor, residual: Tensor | None, cache: KVCache, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        joined = self._joined(x, residual)
        mixed = self.mixer(joined, cache, batch.for_group(cache.group))
        normed = NormedInput(self._ops, mixed, joined.stream(), self._mlp_norm, self._eps)
        return self._mlp(normed, batch), normed.stream()

    def store(
        self, x: Tensor, residual: Tensor | None, cache: KVCache, batch: ForwardBatch
    ) -> None:
        self.mixer.store(self._joined(x, residual), cache, batch.for_group(cache.group))

    def _joined(self, embedded: Tensor, features: Tensor | None) -> NormedInput:
        assert features is not None
        token, _ = self._ops.rms_norm(embedded, self._token_norm, self._eps)
        hidden, _ = self._ops.rms_norm(features, self._hidden_norm, self._eps)
        stream = hidden if self._norm_before_residual else features
        return _ComputedInput(side_by_side(token, hidden), stream)


class _ComputedInput(NormedInput):
    """One that is no single norm, so that no product can take it in."""

    def __init__(self, normed: Tensor, stream: Tensor) -> None:
        self._tensor, self._stream = normed, stream

    def tensor(self) -> Tensor:
        return self._tensor

    def fuses_into(self, product: FusedLinear, gated: bool) -> bool:
        return False

    def stream(self) -> Tensor:
        return self._stream


def _draft_vocabulary(build: LayerBuilder, config: Eagle3Config) -> Tensor | None:
    """[draft vocabulary] int64: the model's id of each token. None if it has them all."""
    count, vocab_size = config.draft_vocab_size, config.decoder.vocab_size
    if count == vocab_size:
        return None
    ids = torch.arange(count)
    if build.weights.names:  # else they are random
        ids += build.weights.read_raw("d2t", (count,)).long()  # stored as differences
    if ids.min() < 0 or ids.max() >= vocab_size or len(set(ids.tolist())) < count:
        raise StartupError("The head's d2t must lead to distinct tokens of the model's vocabulary.")
    return ids.to(build.weights.device)
