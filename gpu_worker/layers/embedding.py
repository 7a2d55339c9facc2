"""The token embedding and the LM head. Each rank holds a run of the vocabulary."""

import torch
from torch import Tensor

from gpu_worker.layers.builder import LayerBuilder
from gpu_worker.quantization.method import LinearSpec, Projection


def _vocab_shard(build: LayerBuilder) -> tuple[range, int]:
    """This rank's ids, and the length to which every rank pads its own, as gathering needs."""
    length = -(-build.config.vocab_size // build.group.tp_size)
    first = build.group.tp_rank * length
    return range(build.config.vocab_size)[first : first + length], length


def _stored_type(build: LayerBuilder, name: str, shape: tuple[int, int]) -> torch.dtype:
    return build.weights.read_raw(f"{name}.weight", shape, range(1)).dtype


def rounded(scale: float, dtype: torch.dtype) -> float:
    return float(torch.tensor(scale, dtype=dtype, device="cpu"))


class VocabParallelEmbedding:
    def __init__(
        self, build: LayerBuilder, name: str, part: tuple[int, range] | None = None
    ) -> None:
        """`part` is for a table that is only looked up: its width, and the columns to keep."""
        (rows, length), weights, dtype = _vocab_shard(build), build.weights, build.weights.dtype
        width, columns = part or (build.config.hidden_size, range(build.config.hidden_size))
        shape, stored = (build.config.vocab_size, width), getattr(torch, build.config.dtype)
        narrower = part and stored.itemsize < dtype.itemsize
        # Widening would double it and add nothing. The file has the last word on its type.
        if narrower and (not weights.names or _stored_type(build, name, shape) == stored):
            dtype = stored
        self.table = torch.empty((length, len(columns)), dtype=dtype, device=weights.device)
        self.table[len(rows) :] = 0
        weights.read_into(self.table[: len(rows)], f"{name}.weight", shape, rows, columns)
        self.first = rows.start if build.group.tp_size > 1 else None
        self.ops, self.group = build.ops, build.group

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self.group.all_reduce(self.ops.embed(self.table, token_ids, self.first))


class LMHead:
    def __init__(self, build: LayerBuilder, source: str | VocabParallelEmbedding) -> None:
        """`source` is its own module's name, or the embedding to which it is tied."""
        self.config, self.ops, self.group = build.config, build.ops, build.group
        if isinstance(source, VocabParallelEmbedding):
            self.project = build.ops.prepare_linear(source.table, None, True)
            return
        rows, length = _vocab_shard(build)
        spec = LinearSpec(
            name=source,
            parts=(Projection(source, self.config.vocab_size, rows),),
            inputs=self.config.hidden_size,
            columns=range(self.config.hidden_size),
            padding=length - len(rows),
            wide=True,
        )
        self.project = build.linear(spec)

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self.project(hidden)
        if self.config.logit_scale != 1:
            logits = self.ops.scale(logits, self.config.logit_scale)
        if self.config.logit_softcap:
            logits = self.ops.soft_cap(logits, self.config.logit_softcap)
        return self.group.all_gather(logits)[:, : self.config.vocab_size]
