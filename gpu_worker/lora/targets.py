"""The modules of one rank that an adapter may change, and that rank's shard of each pair.

A pair is cut as its module is. Where ranks split the outputs, each holds all of A and its own rows
of B. Where they split the inputs, each holds its own columns of A and all of B, and the layer's
all-reduce adds up the results. So an adapter needs no collective of its own.
"""

from dataclasses import dataclass
from itertools import accumulate, groupby

import torch

from gpu_worker.kernels.lora import Pair, Segments
from gpu_worker.quantization.method import LinearSpec


@dataclass(frozen=True, slots=True)
class Target:
    """One segment of a product: some of the outputs of one module."""

    module: str
    shape: tuple[int, int]  # the whole module's outputs and inputs
    rows: tuple[range, ...]
    columns: range

    @property
    def outputs(self) -> int:
        return sum(map(len, self.rows))

    def shard(self, pair: Pair | None) -> Pair | None:
        if pair is None:
            return None
        b = torch.cat([pair.b[rows.start : rows.stop] for rows in self.rows])
        return Pair(pair.a[:, self.columns.start : self.columns.stop], b)


def targets_of(spec: LinearSpec) -> list[Target]:
    """Neighbouring parts of one module share their A, so they make one segment."""
    return [
        Target(module, (outputs, spec.inputs), tuple(part.rows for part in parts), spec.columns)
        for (module, outputs), parts in groupby(spec.parts, lambda part: (part.name, part.outputs))
    ]


def segments_of(targets: list[Target], first_entry: int, device: torch.device) -> Segments:
    bounds = list(accumulate((target.outputs for target in targets), initial=0))
    return Segments.of(first_entry, len(targets[0].columns), bounds, device)
