"""The token embedding and the LM head. Each rank holds a run of the vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor

from gpu_worker.checkpoint.tensor_names import EMBEDDING, HEAD
from gpu_worker.kernels.forward_batch import SortedTokens
from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.lora.slots import AddLoRA
from gpu_worker.quantization.method import LinearSpec, Projection

COMPARED_AT_ONCE = 1024  # rows


def _vocab_shard(build: LayerBuilder, name: str) -> LinearSpec:
    """This rank's ids. Every rank pads its own to one length, as gathering needs."""
    vocab, hidden = build.config.vocab_size, build.config.hidden_size
    length = -(-vocab // build.group.tp_size)
    rows = range(vocab)[build.group.tp_rank * length :][:length]
    return LinearSpec(
        name=name,
        parts=(Projection(name, vocab, rows),),
        inputs=hidden,
        columns=range(hidden),
        padding=length - len(rows),
        wide=True,
        exact=True,
    )


def adapt_embedding(build: LayerBuilder) -> AddLoRA | None:
    """An embedding is a product with a one-hot row. Every rank holds the whole of its pair."""
    vocab, hidden = build.config.vocab_size, build.config.hidden_size
    parts = (Projection(EMBEDDING, hidden, range(hidden)),)
    return build.adapt(LinearSpec(name=EMBEDDING, parts=parts, inputs=vocab, columns=range(vocab)))


def rounded(scale: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(scale, dtype=dtype, device="cpu"))


class VocabParallelEmbedding:
    def __init__(
        self, build: LayerBuilder, name: str, part: tuple[int, range] | None = None
    ) -> None:
        """`part` is for a table that is only looked up: its width, and the columns to keep."""
        spec = _vocab_shard(build, name)
        if part:
            spec = replace(spec, inputs=part[0], columns=part[1], wide=False)
        self.table = build.method.load_table(spec, build.weights, build.ops)
        self.rows, self.group, self._device = spec.parts[0].rows, build.group, build.weights.device
        self.first = self.rows.start if build.group.tp_size > 1 else None

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self.group.all_reduce(self.table.embed(token_ids, self.first))

    def same_as(self, other: "VocabParallelEmbedding") -> bool:
        ids = torch.arange(len(self.rows), dtype=torch.int32, device=self._device)
        return all(
            torch.equal(self.table.embed(some), other.table.embed(some))
            for some in torch.split(ids, COMPARED_AT_ONCE)
        )


class LMHead:
    def __init__(self, build: LayerBuilder, source: str | VocabParallelEmbedding) -> None:
        """`source` is its own module's name, or the embedding to which it is tied."""
        self.config, self.ops, self.group = build.config, build.ops, build.group
        self._add_lora = build.adapt(_vocab_shard(build, HEAD))
        if isinstance(source, VocabParallelEmbedding):
            self.project = source.table.project
        else:
            self.project = build.linear(_vocab_shard(build, source))

    def __call__(self, hidden: Tensor, adapters: SortedTokens | None = None) -> Tensor:
        logits = self.project(hidden)
        if self._add_lora:
            logits = self._add_lora(logits, hidden, adapters)
        if self.config.logit_scale != 1:
            logits = self.ops.scale(logits, self.config.logit_scale)
        if self.config.logit_softcap:
            logits = self.ops.soft_cap(logits, self.config.logit_softcap)
        return self.group.all_gather(logits)[:, : self.config.vocab_size]
