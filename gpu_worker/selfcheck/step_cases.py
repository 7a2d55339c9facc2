"""Cases for the kernels at the two ends of a step. Each runs on a small request table of its own.

Token ids and positions must be exact. So a case marks the values that differ from the reference's,
and expects no mark.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import Ops, SamplingMetadata
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.step import (
    LOGPROB_COLUMNS,
    BatchTensors,
    Bitmask,
    Requests,
    Results,
    RowSettings,
    Samples,
    TableTensors,
    Writes,
    join_settings,
    settings_shapes,
)
from gpu_worker.selfcheck.case import Case, Inputs

SPARE, MAX_LEN, GROUPS = 8, 2200, 2  # rows this long span several tiles
TOLERANCE = 1e-3  # on a logit or a logprob


def batch_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    size = inputs.shapes.block_size
    table = _table(torch.arange(3), size)
    pairs = torch.stack([torch.arange(1500) * 7 % 1999, torch.arange(1500) - 700], dim=1)
    writes = Writes(_ints([1300]), pairs)
    yield _case("table writes", _apply_writes, ops, inputs, _ints([0] * 2000), writes)

    table.computed[:4] = _ints([2190, 0, 9, 700])
    table.tokens[3, 699:701] = _ints([5, 1])  # a token that has not come before
    rows, wanted = _ints([3, 0, 5, SPARE, 1, 2, 4]), _ints([4, 9, 0, 0, 2, 7, 15])
    yield _case("n-gram drafts", _draft_ngrams, ops, inputs, table, rows, wanted)

    rows, offsets = _ints([0, 5, SPARE, SPARE, 1, 3]), _ints([0, -2, 0, 0, 0, 0])
    requests = Requests(
        rows, offsets, _ints([3, 0, 0, 0, 0, 0]), _ints([0, 4, 7, 8, 8, 1108, 1113])
    )
    for name, drafting in (("a padded batch", False), ("a draft model's batch", True)):
        yield _case(name, partial(_build_batch, size, drafting), ops, inputs, table, requests)


def choice_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    """Five tokens lead in every row of logits, and each row's settings change which one wins."""
    yield from _sampling_cases(ops, inputs)
    vocabulary = inputs.shapes.vocab_size
    best = torch.tensor([-1, 0, 33, 1, 34]) % vocabulary
    table, settings = _table(best, inputs.shapes.block_size), _settings(best, vocabulary)
    table.computed[[0, 2, 3, 5]] = _ints([20, 12, 12, 1500])
    table.tokens[0, 20:23], table.tokens[2, 12] = best[[0, 0, 1]].int(), best[1]
    table.tokens[3, 9:12] = best[[4, 3, 4]].int()
    table.drafted[:3] = _ints([3, 0, 1])

    rows = _ints([0, 0, 0, 0, 0, 1, 2, 2, SPARE, 3, 4, 5, 6, 7])
    offsets = _ints([0, 1, 2, 3, 4, 0, 0, 1, 0, 0, 0, 0, 0, 0])
    spans = _ints([5, 0, 0, 0, 0, 1, 2, 0, 0, 1, 1, 1, 1, 1])
    samples = Samples(rows, offsets, spans, 2 * _ints(range(len(rows))), torch.zeros_like(rows))
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(len(rows), vocabulary, generator=generator, dtype=torch.float32)
    logits[:, best] = logits.new_tensor([12, 11, 10, 9, 8])
    logits[-1, best[2]] = torch.nan
    words = torch.stack([_all_but(best[:count], vocabulary) for count in (1, 3)])
    bitmask = Bitmask(torch.where(rows == 6, 1, -1).int(), words)
    state = (logits, table, settings)
    yield _case("every setting", partial(_choose, False), ops, inputs, *state, samples, bitmask)

    firsts = offsets == 0
    state, samples = (logits[firsts], table, settings), Samples(*(s[firsts] for s in samples))
    yield _case("a draft model's choice", partial(_choose, True), ops, inputs, *state, samples)


def _sampling_cases(ops: Ops, inputs: Inputs) -> Iterator[Case]:
    """Each marks the chosen tokens in rows of zeros, so that any other token is a large error."""
    # One limit at a time, and so hot that without it almost any token would be drawn.
    settings = {
        "greedy": (0.0, 0, 1.0, 0.0),
        "temperature": (1.3, 0, 1.0, 0.0),
        "top-k": (8.0, 5, 1.0, 0.0),
        "top-p": (8.0, 0, 0.02, 0.0),
        "min-p": (8.0, 0, 1.0, 0.7),
    }
    rows = 32 if inputs.thorough else 3
    logits = inputs.normal(rows, inputs.shapes.vocab_size, std=3, dtype=torch.float32)
    counting = torch.arange(rows, dtype=torch.int32, device=inputs.device)

    def marked(tokens: Tensor) -> Tensor:
        return torch.zeros_like(logits).scatter_(1, tokens.long()[:, None], 1.0)

    def sample(metadata: SamplingMetadata) -> Tensor:
        return marked(ops.sample(logits, metadata))

    for name, (temperature, top_k, top_p, min_p) in settings.items():
        metadata = SamplingMetadata(
            temperatures=logits.new_full((rows,), temperature),
            top_ks=counting.new_full((rows,), top_k),
            top_ps=logits.new_full((rows,), top_p),
            min_ps=logits.new_full((rows,), min_p),
            seeds=counting.long() * -(2**40 + 1),
            choices=counting,
            positions=counting * 7,
            # As the sampler sets them, since a backend may then take a shorter path.
            any_random=temperature > 0,
            any_truncated=top_k > 0 or top_p < 1 or min_p > 0,
        )
        expected = marked(reference.sample(logits, metadata))
        yield Case(f"{name}, {rows} rows", partial(sample, metadata), expected)


def _table(alphabet: Tensor, block_size: int) -> TableTensors:
    generator = torch.Generator().manual_seed(0)
    picks = torch.randint(len(alphabet), (SPARE + 1, MAX_LEN), generator=generator)
    shape = (GROUPS, SPARE + 1, -(-MAX_LEN // block_size))
    blocks = torch.randint(999, shape, generator=generator, dtype=torch.int32)
    computed, drafted = _ints([40] * SPARE + [0]), _ints([1] * SPARE + [0])
    shifts = _ints([-17, 0, 0, -600, 0, -5, 0, 0, 0])
    return TableTensors(alphabet[picks].int(), computed, drafted, blocks, shifts)


def _settings(best: Tensor, vocabulary: int) -> RowSettings:
    shapes = settings_shapes(SPARE + 1, vocabulary)
    settings = join_settings([torch.from_numpy(np.zeros_like(each)) for each in shapes])
    draws, s = settings
    s.prompt_lens[:SPARE] = 10
    s.logprob_counts[:3] = _ints([1 + min(20, vocabulary), 3, 1])
    s.logprob_id_counts[1], s.logprob_ids[1, :2] = 2, best[[4, 1]]
    s.bias_counts[1], s.bias_ids[1, :3], s.biases[1, :3] = 2, best[1:4], torch.tensor([-1, 5, 9])
    s.min_lens[2], s.stop_counts[2], s.stop_ids[2, :2] = 13, 1, best[:2]
    # The output ends as the first begins, the second is one token, and the third starts too early.
    s.bad_counts[3], s.bad_ids[3, :8] = 8, best[[3, 4, 0, 1, 4, 3, 4, 2]]
    s.bad_lens[3, :8] = _ints([0, 0, 3, 1, 0, 0, 0, 4])
    s.restricted[4], s.allowed[4] = 1, _all_but(best[:2], vocabulary)
    s.penalised[5], s.penalties[5] = 1, s.penalties.new_tensor([1.5, 0.02, -0.4])
    draws.temperatures[6], draws.top_ks[6], draws.top_ps[6] = 30, 50, 1
    draws.seeds[6], draws.choices[6] = -(2**40 + 1), 2
    return settings


def _all_but(tokens: Tensor, vocabulary: int) -> Tensor:
    allowed = np.ones(-(-vocabulary // 32) * 32, np.bool_)
    allowed[tokens.numpy()] = False
    return torch.from_numpy(np.packbits(allowed, bitorder="little").view(np.int32))


def _apply_writes(ops: Ops, memory: Tensor, writes: Writes) -> list[Tensor]:
    ops.apply_writes(memory, writes)
    return [memory, writes.length]


def _draft_ngrams(ops: Ops, table: TableTensors, rows: Tensor, wanted: Tensor) -> list[Tensor]:
    ops.draft_ngrams(table, rows, wanted)
    return list(table)


def _build_batch(
    size: int, drafting: bool, ops: Ops, table: TableTensors, requests: Requests
) -> list[Tensor]:
    count, tokens, blocks = len(requests.rows), 1120, table.block_tables.shape[2]
    shapes = [(tokens,), (tokens,), (count,), (GROUPS, tokens), (GROUPS, count, blocks)]
    out = BatchTensors(*(table.tokens.new_full(shape, -7) for shape in shapes))
    out = out._replace(slot_mappings=out.slot_mappings.long())
    ops.build_batch(table, size, requests, out, drafting)
    in_context = torch.arange(blocks, device=out.seq_lens.device) * size < out.seq_lens[:, None]
    return [*table, *out._replace(block_tables=out.block_tables * in_context)]


def _choose(
    drafting: bool,
    ops: Ops,
    logits: Tensor,
    table: TableTensors,
    settings: RowSettings,
    samples: Samples,
    bitmask: Bitmask | None = None,
) -> list[Tensor]:
    count = 2 * len(logits)
    results = Results(table.tokens.new_zeros(count), logits.new_zeros(count, LOGPROB_COLUMNS))
    ops.choose(logits, table, settings, samples, results, bitmask, drafting)
    reported = results.logprobs * (results.token_ids >= 0)[:, None]
    return [logits, *table, *samples, results.token_ids, reported]


def _case(
    name: str, run: Callable[..., list[Tensor]], ops: Ops, inputs: Inputs, *state: Any
) -> Case:
    """`run` changes the state, so each call gets a copy."""

    def outcome(backend: Ops, device: torch.device) -> Tensor:
        changed = run(backend, *_copy(state, device))
        return torch.cat([each.flatten().float() for each in changed])[None]

    wanted = outcome(TorchOps(), torch.device("cpu")).to(inputs.device)

    def differences() -> Tensor:
        close = outcome(ops, inputs.device).isclose(wanted, 0, TOLERANCE, equal_nan=True)
        return (~close).float()

    return Case(name, differences, torch.zeros_like(wanted))


def _copy(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    return getattr(value, "_make", tuple)(_copy(each, device) for each in value)


def _ints(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)
