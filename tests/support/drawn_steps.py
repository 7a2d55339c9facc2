"""For `drawn_kernels.py`: the two ends of a step, on drawn request tables. They must be exact."""

from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import strategies as st

from gpu_worker.kernels import reference
from gpu_worker.kernels.ops import SamplingMetadata
from gpu_worker.kernels.step import (
    LIST_WIDTH,
    LOGPROB_COLUMNS,
    MAX_SPAN,
    BatchTensors,
    Bitmask,
    Requests,
    Results,
    Samples,
    TableTensors,
    Writes,
    join_settings,
    settings_shapes,
)
from gpu_worker.selfcheck import step_cases
from gpu_worker.selfcheck.case import Case
from octavo_core.api.limits import MAX_LOGPROBS

ON_CPU = SimpleNamespace(device=torch.device("cpu"))
VOCABULARIES = st.integers(1, 70) | st.integers(71, 3000)
# Temperature, top-k, top-p and min-p. No share is a round one, on which equal logits could land.
DRAWS = st.tuples(
    st.sampled_from([0.0, 0.7, 4.0]),
    st.sampled_from([0, 1, 7, 900, 2**31 - 1]),
    st.sampled_from([1.0, 0.9137, 0.2171]),
    st.sampled_from([0.0, 0.1, 1.0]),
)


def ints(values):
    return torch.tensor(np.array(values), dtype=torch.int32)


def _generator(draw):
    return np.random.default_rng(draw(st.integers(0, 2**16)))


def _logits(draw, random, rows, vocabulary):
    logits = torch.from_numpy(3 * random.standard_normal((rows, vocabulary), np.float32))
    logits[:, 1 :: draw(st.integers(1, 50))] = -torch.inf
    return logits


def sampling(draw, ops, _dtype):
    random, settings = _generator(draw), draw(st.lists(DRAWS, min_size=1, max_size=9))
    logits = _logits(draw, random, len(settings), draw(VOCABULARIES))
    temperatures, top_ks, top_ps, min_ps = map(torch.tensor, zip(*settings, strict=True))
    seeds = torch.from_numpy(random.integers(-(2**63), 2**63, len(settings)))
    choices, positions = ints(random.integers(2**31, size=(2, len(settings))))
    metadata = SamplingMetadata(
        temperatures=temperatures,
        top_ks=top_ks.int(),
        top_ps=top_ps,
        min_ps=min_ps,
        seeds=seeds,
        choices=choices,
        positions=positions,
    )

    def outcome(backend):
        kept = (logits >= backend.cutoffs(logits, metadata)[:, None]) & logits.isfinite()
        return torch.cat([kept[temperatures > 0].sum(1), backend.sample(logits, metadata)])

    yield Case(
        "sampling", lambda: (outcome(ops) != outcome(reference)).any()[None].float(), torch.zeros(1)
    )


def _table(draw, random, alphabet, block_size, room):
    """Each row has `room` tokens left, and some no more than that."""
    rows, groups, known = (
        draw(st.integers(1, 6)),
        draw(st.integers(1, 3)),
        draw(st.integers(1, 300)),
    )
    computed = [draw(st.integers(1, known)) for _ in range(rows)]
    blocks = -(-(known + room) // block_size)
    return TableTensors(
        tokens=ints(random.choice(alphabet, (rows + 1, known + room))),
        computed=ints([*computed, 0]),
        drafted=ints([0] * (rows + 1)),
        block_tables=ints(random.integers(2**31, size=(groups, rows + 1, blocks))),
        rope_shifts=ints([*random.integers(-50, 1, rows), 0]),
    )


def _some_rows(draw, table):
    """Distinct ones, and perhaps padding among them."""
    spare = len(table.computed) - 1
    rows = draw(st.lists(st.integers(0, spare - 1), min_size=1, unique=True))
    return draw(st.permutations([*rows, *[spare] * draw(st.integers(0, 2))])), spare


def batches(draw, ops, _dtype):
    random, words, block_size = (
        _generator(draw),
        draw(st.integers(1, 3000)),
        1 << draw(st.integers(0, 8)),
    )
    pairs = np.stack([random.permutation(words), random.integers(-(2**31), 2**31, words)], axis=1)
    writes = Writes(ints([draw(st.integers(0, words))]), torch.from_numpy(pairs))
    yield step_cases._case(
        "writes", step_cases._apply_writes, ops, ON_CPU, ints([0] * words), writes
    )

    room = draw(st.integers(1, 70))
    table = _table(draw, random, draw(st.integers(1, 4)), block_size, room)
    rows, spare = _some_rows(draw, table)
    wanted = ints([draw(st.integers(0, min(room, MAX_SPAN) - 1)) * (row != spare) for row in rows])
    yield step_cases._case(
        "drafts", step_cases._draft_ngrams, ops, ON_CPU, table, ints(rows), wanted
    )

    lens = [draw(st.integers(0, 1) if row == spare else st.integers(1, room)) for row in rows]
    offsets = [-draw(st.integers(0, int(table.computed[row]))) for row in rows]
    drafts = [draw(st.integers(0, max(length - 1, 0))) for length in lens]
    requests = Requests(*map(ints, (rows, offsets, drafts, [0, *accumulate(lens)])))
    build = partial(
        _build_batch, block_size, sum(lens) + draw(st.integers(0, 9)), draw(st.booleans())
    )
    yield step_cases._case("a batch", build, ops, ON_CPU, table, requests)


def _build_batch(block_size, tokens, drafting, ops, table, requests):
    (groups, _, blocks), count = table.block_tables.shape, len(requests.rows)
    shapes = (tokens,), (tokens,), (count,), (groups, tokens), (groups, count, blocks)
    out = BatchTensors(*(table.tokens.new_full(shape, -7) for shape in shapes))
    out = out._replace(slot_mappings=out.slot_mappings.long())
    ops.build_batch(table, block_size, requests, out, drafting)
    in_context = torch.arange(blocks) * block_size < out.seq_lens[:, None]
    out = out._replace(block_tables=out.block_tables * in_context)
    return [*table, *out, out.slot_mappings % 4093]  # which float32 holds exactly


def _bits(random, rows, vocabulary):
    return ints(random.integers(-(2**31), 2**31, (rows, -(-vocabulary // 32))))


def _frequent(vocabulary):
    """The tokens of which the rows are made."""
    return [0, vocabulary // 2, vocabulary - 1]


def _fill_row(draw, random, settings, row, table, vocabulary):
    def listed(counts, ids, most):
        counts[row] = count = draw(st.sampled_from([0, 1, min(3, most), most]))
        ids[row, :count] = ints(random.permutation(max(count, vocabulary))[:count] % vocabulary)
        return count

    draws, s = settings
    for column, value in zip(draws, (*draw(DRAWS), -(2**40 + row), row), strict=True):
        column[row] = value
    s.prompt_lens[row] = draw(st.integers(1, int(table.computed[row])))
    alternatives = listed(s.logprob_id_counts, s.logprob_ids, min(MAX_LOGPROBS, vocabulary))
    s.logprob_counts[row] = 1 + alternatives if alternatives else draw(st.integers(0, 2))
    listed(s.bias_counts, s.bias_ids, min(LIST_WIDTH, vocabulary))
    s.biases[row] = torch.from_numpy(random.standard_normal(LIST_WIDTH, np.float32))
    listed(s.stop_counts, s.stop_ids, 9)
    s.min_lens[row] = table.computed[row] + draw(st.integers(0, 2))
    ends = sorted({*random.integers(9, size=2).tolist()})[: draw(st.integers(0, 2))]
    s.bad_counts[row], s.bad_ids[row, :9] = (
        max(ends, default=-1) + 1,
        ints(random.choice(_frequent(vocabulary), 9)),
    )
    s.bad_lens[row, ends] = ints(np.diff([-1, *ends]))
    s.restricted[row], s.allowed[row] = draw(st.booleans()), _bits(random, 1, vocabulary)[0]
    s.penalised[row], s.penalties[row] = draw(st.booleans()), torch.tensor([1.5, 0.02, -0.4])


def choices(draw, ops, _dtype):
    random, vocabulary, drafting = _generator(draw), draw(VOCABULARIES), draw(st.booleans())
    span = 1 if drafting else draw(st.integers(1, MAX_SPAN))
    table = _table(draw, random, _frequent(vocabulary), 16, span + drafting + 1)
    rows, spare = _some_rows(draw, table)
    shapes = settings_shapes(spare + 1, vocabulary)
    settings, places = join_settings([torch.from_numpy(np.zeros_like(each)) for each in shapes]), []
    for row in rows:
        count = int(row != spare) and draw(st.integers(1, span))
        places += [(row, at, 0 if at else count) for at in range(count or 1)]
        if count:
            table.drafted[row] = draw(st.integers(0, count - 1))
            _fill_row(draw, random, settings, row, table, vocabulary)
    samples = Samples(
        *map(ints, (*zip(*places, strict=True), range(len(places)), [0] * len(places)))
    )
    logits = _logits(draw, random, len(places), vocabulary)
    logits[:, _frequent(vocabulary)] += draw(st.sampled_from([0, 9]))  # so that drafts stand
    masks = Bitmask(ints(random.integers(-1, 2, len(places))), _bits(random, 2, vocabulary))
    choose = partial(_choose, masks if draw(st.booleans()) else None, drafting)
    yield step_cases._case("choices", choose, ops, ON_CPU, logits, table, settings, samples)


def _choose(masks, drafting, ops, logits, table, settings, samples):
    results = Results(ints([0] * len(logits)), torch.zeros(len(logits), LOGPROB_COLUMNS))
    ops.choose(logits, table, settings, samples, results, masks, drafting)
    reported = torch.where(results.token_ids[:, None] >= 0, results.logprobs, 0)
    return [*table, *samples, results.token_ids, reported]
