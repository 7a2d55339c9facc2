"""A workload run through `LLM`. With no stream to watch, the times come from the receipts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from time import perf_counter

from octavo.bench.target import Sample
from octavo.bench.traffic import Level, cache_salt
from octavo.bench.workload import Conversation, Turn, Workload
from octavo.llm import LLM


def run_offline(
    llm: LLM, workload: Workload, conversations: Sequence[Conversation], level: Level
) -> list[Sample]:
    """One call of `generate` for each batch of `level.concurrency` one-turn conversations."""
    turns = [turn for [turn] in conversations]
    size, salt = level.concurrency or len(turns), cache_salt(workload)
    return [
        sample
        for first in range(0, len(turns), size)
        for sample in _run_batch(llm, workload, turns[first : first + size], salt)
    ]


def _run_batch(llm: LLM, workload: Workload, turns: Sequence[Turn], salt: str) -> Iterator[Sample]:
    prompts = [{"prompt": turn.prompt, "cache_salt": salt} for turn in turns]
    params = [replace(workload.params, max_tokens=turn.max_tokens) for turn in turns]
    start = perf_counter()
    outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
    end = perf_counter()
    receipts = [output.receipt for output in outputs]
    totals = [r.queue_seconds + r.prefill_seconds + r.decode_seconds if r else 0 for r in receipts]
    # The call also checks prompts and builds results. Every request is charged for that.
    origin = end - max(totals)
    for turn, output, receipt, total in zip(turns, outputs, receipts, totals, strict=True):
        yield Sample(
            max_tokens=turn.max_tokens,
            due=start,
            sent=start,
            first=origin + total - receipt.decode_seconds if receipt else None,
            ended=origin + total if receipt else end,
            usage=output.usage,
            error=output.error,
        )
