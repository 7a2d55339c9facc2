"""Cases for the gated delta net. Each is several steps, since only later ones show a slot."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_worker.kernels.delta_net import DeltaNetShape, DeltaNetWeights
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.ops import Ops
from gpu_worker.kernels.pytorch.delta_net import delta_net
from gpu_worker.kernels.state_cache import StateCache
from gpu_worker.selfcheck.case import Case, Inputs


class Run(NamedTuple):
    """One request's part in a step."""

    slot: int
    start: int  # the position of its first token
    tokens: int


Steps = Sequence[Sequence[Run]]


def delta_net_shapes(inputs: Inputs) -> list[DeltaNetShape]:
    return [replace(each, lag=inputs.shapes.max_drafts) for each in inputs.shapes.of(DeltaNetShape)]


def delta_net_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    for shape in delta_net_shapes(inputs):
        width = 1 + shape.lag
        scripts: dict[str, Steps] = {
            "chunks, decoding and drafts": [
                [Run(2, 0, 1), Run(0, 0, 37)],
                [Run(2, 1, width), Run(0, 37, width), Run(1, 0, 2)],
                [Run(2, 2, 1), Run(0, 38 + shape.lag // 2, width), Run(1, 2, 5)],
                [Run(2, 3, 1), Run(0, 38 + shape.lag // 2 + shape.lag, 1), Run(1, 0, 3)],
            ]
        }
        if inputs.thorough or inputs.device.type == "cuda":
            scripts["a long prompt"] = long_prompt(600, shape.lag)
        if inputs.thorough:
            scripts["64 decoding"] = [[Run(slot, at, 1) for slot in range(64)] for at in range(4)]
        for name, steps in scripts.items():
            yield delta_net_case(ops, inputs, shape, name, steps)


def long_prompt(tokens: int, lag: int) -> Steps:
    """A long chunk between two short ones."""
    return [[Run(0, 0, 9)], [Run(0, 9, tokens)], [Run(0, 9 + tokens - lag, 3)]]


def delta_net_case(ops: Ops, inputs: Inputs, shape: DeltaNetShape, name: str, steps: Steps) -> Case:
    net = random_weights(inputs, shape)
    batches = [batch_of(runs, 1 + shape.lag, inputs.device) for runs in steps]
    projected = [inputs.normal(len(batch.positions), sum(shape.projections)) for batch in batches]
    slots = 1 + max(run.slot for runs in steps for run in runs)
    own, expected = (stale_cache(shape, slots, inputs.device) for _ in range(2))
    pairs = list(zip(projected, batches, strict=True))
    requests, tokens = sum(map(len, steps)), sum(map(len, projected))
    return Case(
        name,
        lambda: tuple(ops.delta_net(x, net, own, replace(batch)) for x, batch in pairs),
        tuple(delta_net(x, net, expected, batch) for x, batch in pairs),
        bytes_read=requests * shape.slot_bytes if requests == tokens else 0,
        operations=7 * tokens * shape.outputs * shape.key_dim,
    )


def random_weights(inputs: Inputs, shape: DeltaNetShape) -> DeltaNetWeights:
    def normal(*sizes: int) -> Tensor:
        return inputs.normal(*sizes, dtype=torch.float32)

    return DeltaNetWeights(
        shape=shape,
        conv=normal(shape.taps, shape.channels) * shape.taps**-0.5,
        # Some heads remember hundreds of tokens, and some only a few.
        rates=torch.logspace(-3, 0, shape.value_heads, dtype=torch.float32, device=inputs.device),
        step_bias=normal(shape.value_heads),
        norm=1 + 0.2 * normal(shape.value_dim),
        eps=1e-6,
    )


def stale_cache(shape: DeltaNetShape, slots: int, device: torch.device) -> StateCache:
    """Slots of NaN, with another layer's between them."""
    words = -(-sum(shape.slot_words) // 16) * 16
    memory = torch.full((slots, words + 16), torch.nan, dtype=torch.float32, device=device)
    return StateCache(memory[:, 16:])


def batch_of(runs: Sequence[Run], width: int, device: torch.device) -> ForwardBatch:
    """The leading runs of at most `width` tokens count as decoding."""

    def ints(values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(device)

    lens, ends = [run.tokens for run in runs], [run.start + run.tokens for run in runs]
    decodes = next((i for i, tokens in enumerate(lens) if tokens > width), len(runs))
    positions = ints([run.start + i for run in runs for i in range(run.tokens)])
    return ForwardBatch(
        token_ids=torch.zeros_like(positions),
        positions=positions,
        slot_mapping=torch.full_like(positions, -1, dtype=torch.int64),
        query_start_loc=ints([0, *accumulate(lens)]),
        seq_lens=ints(ends),
        block_tables=positions.new_zeros(len(runs), 1),
        rows=ints([run.slot for run in runs]),
        num_decodes=decodes,
        decode_tokens=sum(lens[:decodes]),
        max_decode_len=max(lens[:decodes], default=1),
        prefill_lens=tuple(lens[decodes:]),
        max_context=max(ends),
    )
