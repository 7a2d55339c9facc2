# mypy: allow-untyped-decorators
"""The end of a step on a GPU: process the logits, sample, verify drafts and write the tokens.

The kernels are the same whatever the requests ask for, so that one graph serves them all. Each
reads its row's settings, and skips what they do not ask for.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpu_worker.kernels import step
from gpu_worker.kernels.gpu.logprobs import report
from gpu_worker.kernels.gpu.penalties import (
    add_biases,
    apply_bitmask,
    forbid,
    forbid_bad_words,
    penalise,
)
from gpu_worker.kernels.gpu.sampling import sample
from gpu_worker.kernels.gpu.tiles import ceil_div, dense, power_of_two
from gpu_worker.kernels.gpu.truncation import INFINITY, MAX_LANES
from gpu_worker.kernels.ops import SamplingMetadata
from gpu_worker.kernels.step import (
    Bitmask,
    DrawSettings,
    LogitSettings,
    Results,
    RowSettings,
    Samples,
    TableTensors,
)

NO_TOKEN = tl.constexpr(step.NO_TOKEN)
REJECTED = tl.constexpr(step.REJECTED)
NOT_DRAFTED = tl.constexpr(step.NOT_DRAFTED)
MAX_SPAN = tl.constexpr(step.MAX_SPAN)
COLUMNS = tl.constexpr(step.LOGPROB_COLUMNS)
TILE = tl.constexpr(8192)


def choose(
    logits: Tensor,
    table: TableTensors,
    settings: RowSettings,
    samples: Samples,
    results: Results,
    bitmask: Bitmask | None = None,
    drafting: bool = False,
) -> None:
    logits = dense(logits)
    count, vocabulary = logits.shape
    unchanged = torch.empty_like(logits)  # filled only for samples that report logprobs
    sizes = (table.tokens.shape[1], int(drafting), settings.logits.bias_ids.shape[1], vocabulary)
    shared = (logits, unchanged, table, settings.logits, samples, *sizes)
    draws = DrawSettings(*(each.new_empty(count) for each in settings.draws))
    positions = table.computed.new_empty(count)
    _process_logits[(count,)](
        *shared,
        torch.empty_like(logits, dtype=torch.int32),
        bitmask or Bitmask(positions, positions),  # unread then, and no second variant to compile
        int(bitmask is not None),
        settings.draws,
        draws,
        positions,
        num_warps=8,
    )
    drawn = sample(logits, SamplingMetadata(**draws._asdict(), positions=positions))
    lanes = min(MAX_LANES, power_of_two(vocabulary))
    depth = power_of_two(ceil_div(vocabulary, lanes))
    _commit_tokens[(count,)](*shared, drawn, results, lanes, depth, num_warps=8)


@triton.jit(do_not_specialize=["max_len", "drafting", "masked"])
def _process_logits(
    logits: tl.tensor, unchanged: tl.tensor, table: TableTensors, settings: LogitSettings,
    samples: Samples, max_len: tl.tensor, drafting: tl.tensor, WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr, tally: tl.tensor, bitmask: Bitmask, masked: tl.tensor,
    by_row: DrawSettings, draws: DrawSettings, positions: tl.tensor,
) -> None:  # fmt: skip
    """Look up how a sample is drawn, and change its logits."""
    sample = tl.program_id(0).to(tl.int64)
    row = tl.load(samples.rows + sample).to(tl.int64)
    position = tl.load(table.computed + row) + tl.load(samples.offsets + sample)
    position += drafting * (1 + tl.load(table.drafted + row))
    produced = position - tl.load(settings.prompt_lens + row)
    tl.store(positions + sample, produced)
    for field in tl.static_range(len(draws)):
        tl.store(draws[field] + sample, tl.load(by_row[field] + row))

    logits += sample * VOCABULARY
    if (tl.load(settings.logprob_counts + row) > 0) & (drafting == 0):
        for first in range(0, VOCABULARY, TILE):
            tokens = first + tl.arange(0, TILE)
            x = tl.load(logits + tokens, tokens < VOCABULARY)
            tl.store(unchanged + sample * VOCABULARY + tokens, x, tokens < VOCABULARY)
        tl.debug_barrier()

    history, own, words = table.tokens + row * max_len, row * WIDTH, (VOCABULARY + 31) // 32
    biases = tl.load(settings.bias_counts + row)
    add_biases(logits, settings.bias_ids + own, settings.biases + own, biases)
    if position < tl.load(settings.min_lens + row):
        forbid(logits, settings.stop_ids + own, tl.load(settings.stop_counts + row))
    bad_ids, bad_lens = settings.bad_ids + own, settings.bad_lens + own
    bad_count = tl.load(settings.bad_counts + row)
    forbid_bad_words(logits, history + position, produced, bad_ids, bad_lens, bad_count)
    if tl.load(settings.restricted + row) != 0:
        apply_bitmask(logits, settings.allowed + row * words, VOCABULARY)
    mask = tl.load(bitmask.indices + sample, masked != 0, -1).to(tl.int64)
    if mask >= 0:
        apply_bitmask(logits, bitmask.words + mask * words, VOCABULARY)
    if tl.load(settings.penalised + row) != 0:
        penalise(logits, tally + sample * VOCABULARY, history, position, settings, row)


@triton.jit(do_not_specialize=["max_len", "drafting"])
def _commit_tokens(
    logits: tl.tensor, unchanged: tl.tensor, table: TableTensors, settings: LogitSettings,
    samples: Samples, max_len: tl.tensor, drafting: tl.tensor, WIDTH: tl.constexpr,
    VOCABULARY: tl.constexpr, drawn: tl.tensor, results: Results, LANES: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """The program of a row's first sample writes all that the row gains."""
    first = tl.program_id(0).to(tl.int64)
    span = tl.load(samples.spans + first)
    row = tl.load(samples.rows + first).to(tl.int64)
    logits += first * VOCABULARY
    if (span > 0) & (drafting != 0):
        _add_draft(table, row, max_len, _chosen(logits, drawn + first, 0, span > 0, VOCABULARY))
    if (span > 0) & (drafting == 0):
        index = tl.load(samples.result_indices + first)
        out = results.token_ids + index
        accepted = _verify(table, row, max_len, logits, drawn + first, span, out, VOCABULARY)
        tl.store(samples.result_indices + first, index + 1)
        count = tl.load(settings.logprob_counts + row)
        listed = tl.load(settings.logprob_id_counts + row)
        for at in range(tl.where(count > 0, accepted + 1, 0)):
            report(
                unchanged + (first + at) * VOCABULARY, tl.load(drawn + first + at), count - 1,
                settings.logprob_ids + row * WIDTH, listed,
                results.logprobs + (index + at) * COLUMNS, VOCABULARY, LANES, DEPTH,
            )  # fmt: skip


@triton.jit
def _add_draft(table: TableTensors, row: tl.tensor, max_len: tl.tensor, token: tl.tensor) -> None:
    drafted = tl.load(table.drafted + row)
    position = tl.load(table.computed + row) + 1 + drafted
    sound = (token != NO_TOKEN) & (position < max_len)
    tl.debug_barrier()  # every thread has read what is about to be overwritten
    tl.store(table.tokens + row * max_len + position, token, sound)
    tl.store(table.drafted + row, drafted + 1, sound)


@triton.jit
def _verify(
    table: TableTensors, row: tl.tensor, max_len: tl.tensor, logits: tl.tensor, drawn: tl.tensor,
    span: tl.tensor, out: tl.tensor, VOCABULARY: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Move the row past the drafts that stand, give it its next input, and count those drafts."""
    computed, at = tl.load(table.computed + row), tl.arange(0, MAX_SPAN)
    places = table.tokens + row * max_len + computed + at
    follows_draft = (at > 0) & (at < span) & (at <= tl.load(table.drafted + row))
    chosen = _chosen(logits, drawn, at, at < span, VOCABULARY)
    before = _chosen(logits, drawn, at - 1, follows_draft, VOCABULARY)
    agrees = follows_draft & (tl.load(places - 1, follows_draft, 0) == before)
    stands = (at == 0) | (agrees & (chosen != NO_TOKEN))
    accepted = tl.min(tl.where(stands, MAX_SPAN, at)) - 1
    tl.debug_barrier()  # every thread has read what is about to be overwritten

    tl.store(places, tl.maximum(chosen, 0), (at == accepted) & (computed + at < max_len))
    tl.store(table.computed + row, computed + accepted)
    failed = tl.where(follows_draft, REJECTED, NOT_DRAFTED)
    tl.store(out + at, tl.where(at <= accepted, chosen, failed), at < span)
    return accepted


@triton.jit
def _chosen(
    logits: tl.tensor, drawn: tl.tensor, at: tl.tensor, live: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    tokens = tl.load(drawn + at, live, 0)
    scores = tl.load(logits + at * VOCABULARY + tokens, live, 0.0)
    return tl.where(tl.abs(scores) < INFINITY, tokens, NO_TOKEN)
