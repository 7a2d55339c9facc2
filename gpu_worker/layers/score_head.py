"""A decoder's score for a pair, from its last token's state. Every rank holds all of it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.layers.embedding import VocabParallelEmbedding
from octavo_core.errors import StartupError

SCORE = "score"


class Classifier:
    def __init__(self, build: LayerBuilder) -> None:
        weights, name = build.weights, f"{SCORE}.weight"
        if weights.names and name not in weights.names:
            raise StartupError(
                f"The checkpoint has no {name}. For a language model that answers yes or no, give "
                f"""--hf-overrides '{{"classifier_from_token": ["no", "yes"]}}'."""
            )
        self._weight = weights.read(name, (1, build.config.hidden_size)).float()
        build.refuse_unread(f"{SCORE}.")

    def __call__(self, vectors: Tensor) -> Tensor:
        return functional.linear(vectors, self._weight)


class TokenScore:
    """The logit of one token, less that of another. It keeps only their rows of the LM head."""

    def __init__(
        self, build: LayerBuilder, source: str | VocabParallelEmbedding, token_ids: Sequence[int]
    ) -> None:
        table = VocabParallelEmbedding(build, source) if isinstance(source, str) else source
        ids = torch.tensor(token_ids, dtype=torch.int32, device=build.weights.device)
        self._rows = table(ids).float() * build.config.logit_scale
        self._cap = build.config.logit_softcap

    def __call__(self, vectors: Tensor) -> Tensor:
        logits = functional.linear(vectors, self._rows)
        if self._cap:
            logits = torch.tanh(logits / self._cap) * self._cap
        return logits[:, :1] - logits[:, 1:].sum(dim=1, keepdim=True)
