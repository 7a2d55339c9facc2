"""Paged attention on a GPU: which backend takes which requests of a batch.

Decoding tokens go to `decode.py`. A prompt chunk goes to the first `PrefillBackend` that was timed
faster on this card and can take it, and otherwise to `prefill.py`, which takes any.
"""

from collections.abc import Hashable
from functools import cache
from typing import Protocol

from torch import Tensor

from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.gpu.choices import Choice, Choices
from gpu_worker.kernels.gpu.decode import decode
from gpu_worker.kernels.gpu.flash import AttentionCall, Heads
from gpu_worker.kernels.gpu.prefill import prefill
from gpu_worker.kernels.gpu.sdpa import CUDNN, FLASH
from gpu_worker.kernels.gpu.tiles import dense
from gpu_worker.kernels.ops import AttentionSpec, KVCache


class PrefillBackend(Hashable, Protocol):
    """Another way to attend from some prompt chunks. Its `repr` names it in the cache."""

    @property
    def timed_at(self) -> tuple[int, ...]:
        """The lengths of prompt at which it is checked and timed."""

    def supports(self, heads: Heads) -> bool:
        """Whether it is worth trying. One that then raises on this card is left out as well."""

    def takes(self, tokens: int, context: int, spec: AttentionSpec) -> bool:
        """`context` is an upper bound."""

    def __call__(self, call: AttentionCall, tokens: slice) -> None:
        """Write the results of one chunk."""


PREFILL_BACKENDS: tuple[PrefillBackend, ...] = (*CUDNN, FLASH)


@cache
def backend_choice(backend: PrefillBackend, heads: Heads) -> Choice[PrefillBackend | None]:
    return Choice(f"prompts of {list(backend.timed_at)} tokens for {heads}", (None, backend))


def attention(
    queries: Tensor, cache: KVCache, batch: ForwardBatch, spec: AttentionSpec, choices: Choices
) -> Tensor:
    queries = dense(queries)
    out = new_result(queries, batch)
    call = AttentionCall(queries, out, cache, batch, spec, Heads.of(cache, queries))
    if batch.num_decodes:
        decode(call, choices)
    if batch.prefill_lens:
        _prefill_chunks(call, choices)
    return out


def new_result(queries: Tensor, batch: ForwardBatch) -> Tensor:
    """The kernels write only tokens that belong to a request, and the others must be zero."""
    owned = batch.num_decodes + sum(batch.prefill_lens)
    all_owned = batch.max_decode_len <= 1 and len(queries) == owned and not batch.bounds_only
    return (queries.new_empty if all_owned else queries.new_zeros)(queries.shape)


def _prefill_chunks(call: AttentionCall, choices: Choices) -> None:
    batch, lens = call.batch, call.batch.prefill_lens
    faster = [each for each in PREFILL_BACKENDS if choices[backend_choice(each, call.heads)]]
    # A graph's batch has only bounds on the lengths, and these backends need the lengths.
    contexts = batch.prefill_contexts if faster and not batch.bounds_only else ()
    rest = 0  # the first chunk that has no results yet
    for chunk, context in enumerate(contexts):
        able = (each for each in faster if each.takes(lens[chunk], context, call.spec))
        if backend := next(able, None):
            if rest < chunk:
                prefill(call, range(rest, chunk), choices)
            first = batch.decode_tokens + sum(lens[:chunk])
            backend(call, slice(first, first + lens[chunk]))
            rest = chunk + 1
    if rest < len(lens):
        prefill(call, range(rest, len(lens)), choices)
