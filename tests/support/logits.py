"""Drives a `Model` over a paged cache by hand, with no runner or planner in between."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kv_cache.layout import BlockLayout
from gpu_worker.kv_cache.pool import KVPool
from gpu_worker.models.loader import load_model
from tests.support.backends import fastest_ops
from tests.support.fake_groups import fake_groups
from tests.support.opening import opened
from tests.support.paged import poison_pool

CPU = torch.device("cpu")
BLOCK = 4


def load(folder, group=None, dtype=torch.float32, kv_dtype=None, ops=None, **settings):
    place = ops or fastest_ops(CPU), CPU, dtype, group or Group.single()
    rounding = {"quantization": settings.get("quantization"), "kv_dtype": kv_dtype}
    return load_model(opened(folder, **settings), *place, **rounding)


def random_texts(lengths=(45, 9, 30), vocab=131):
    rng = random.Random(0)
    return [[rng.randrange(vocab) for _ in range(length)] for length in lengths]


@torch.inference_mode()
def paged_logits(stages, texts):
    """Every position's logits, from prompt chunks and decodes mixed over shuffled, NaN blocks."""
    width = -(-max(map(len, texts)) // BLOCK)
    blocks = len(texts) * width
    tables = torch.randperm(blocks, generator=torch.Generator().manual_seed(0)).view(-1, width)
    ops = getattr(stages[0], "ops", None) or fastest_ops(CPU)  # transformers' models show none
    caches = [_poisoned(ops, stage.cache_specs, blocks, len(texts)) for stage in stages]
    logits, done = [[] for _ in texts], [0] * len(texts)
    while live := [i for i, text in enumerate(texts) if done[i] < len(text)]:
        # A text goes in chunks of 7 while they last, and its last few tokens one at a time.
        counts = {i: 7 if len(texts[i]) - done[i] > 9 else 1 for i in live}
        spans = [(i, range(done[i], done[i] + counts[i])) for i in sorted(live, key=counts.get)]
        batch, hidden = _batch(texts, tables, spans), None
        for stage, own in zip(stages, caches, strict=True):
            hidden = stage.forward(batch, own, hidden).hidden
        rows = stages[-1].logits(hidden).split([len(span) for _, span in spans])
        for (i, span), part in zip(spans, rows, strict=True):
            logits[i].append(part)
            done[i] = span.stop
    return [torch.cat(parts) for parts in logits]


def logits_on_ranks(folder, text, ranks, expert_parallel=False, ops=None, **settings):
    """The ranks are threads. Their kernels are PyTorch's, which round no activation."""
    groups = fake_groups(ranks, expert_parallel)
    models = [load(folder, group, ops=ops or TorchOps(), **settings) for group in groups]
    with ThreadPoolExecutor(ranks) as pool:
        return next(pool.map(lambda model: paged_logits([model], [text])[0], models))


@torch.inference_mode()
def assert_matches(reference, *stages):
    texts = random_texts()
    for text, logits in zip(texts, paged_logits(stages, texts), strict=True):
        expected = reference(torch.tensor([text]), use_cache=False).logits[0]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


def _poisoned(ops, specs, blocks, slots):
    layout = BlockLayout(specs, [0] * len(specs), BLOCK)
    pool = KVPool(layout, blocks, ops, CPU, slots)
    poison_pool(pool)
    return pool.caches


def _batch(texts, tables, spans):
    def ints(values):
        return torch.tensor(list(values), dtype=torch.int32)

    places = [(i, position) for i, span in spans for position in span]
    lengths = [len(span) for _, span in spans]
    return ForwardBatch(
        token_ids=ints(texts[i][p] for i, p in places),
        positions=ints(p for _, p in places),
        slot_mapping=torch.tensor([tables[i, p // BLOCK] * BLOCK + p % BLOCK for i, p in places]),
        query_start_loc=ints(accumulate(lengths, initial=0)),
        seq_lens=ints(span.stop for _, span in spans),
        block_tables=tables[[i for i, _ in spans]].int(),
        rows=ints(i for i, _ in spans),
        num_decodes=lengths.count(1),
        decode_tokens=lengths.count(1),
        max_decode_len=1,
        prefill_lens=tuple(length for length in lengths if length > 1),
        max_context=max(span.stop for _, span in spans),
    )
