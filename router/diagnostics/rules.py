"""What can be wrong with one replica, each as a function of its step statistics.

A queue alone does not say what to change. If most of a step's time is its fixed cost (reading the
weights, launching kernels), a larger batch is nearly free and the limit that stops it is at
fault. If not, the device is simply full, and only another replica helps.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from octavo_core.protocol.step_stats import Record, ReplicaRecord, StepSummary
from router.diagnostics.finding import Finding, counted

# A condition must last this long, and take this share of a replica's busy time, to be reported.
MIN_SECONDS = 1.0
MIN_POOL_SECONDS = 0.25  # a want of blocks needs no fit of the steps' cost
HELD_SHARE = 0.3
STALLED_SHARE = 0.2
STARVED_SHARE = 0.15
EVICTED_SHARE = 0.2
FULL_TIER = 0.8  # of its room; from here on it may have evicted
# Above this share of fixed cost a batch is worth enlarging. The budget that is advised against
# stalls leaves a share of 1 / PREFILL_SLOWDOWN, which is less, so the two never pull apart.
ROOMY_SHARE = 0.4
PREFILL_SLOWDOWN = 4
FULL_STEP_SECONDS = 0.05  # little of a longer step is fixed cost
BUSY_SCHEDULER = 0.7
MAX_SLOTS = 64  # that --max-loras takes
_OF_EACH_ATTENTION_RANK = {
    "--max-num-seqs",
    "--max-num-batched-tokens",
    "--num-gpu-blocks-override",
}


def busy_seconds(summary: StepSummary) -> float:
    return summary.device_seconds + summary.starved_seconds


def held_seconds(summary: StepSummary) -> float:
    return sum(_waits(summary))


def _waits(summary: StepSummary) -> tuple[float, ...]:
    for_room = summary.budget_seconds, summary.cap_seconds, summary.blocks_seconds
    return *for_room, summary.adapter_seconds, summary.encoder_seconds


def is_queueing(summary: StepSummary) -> bool:
    return _lasts(held_seconds(summary), busy_seconds(summary), HELD_SHARE)


def examine(replica: ReplicaRecord, scheduler: Record) -> Iterator[Finding]:
    rules = (
        _pool_too_small,
        _limit_too_low,
        _too_few_slots,
        _prefill_stalls,
        _prefixes_evicted,
        _drafts_wasted,
    )
    ranks = replica.spec.attention_ranks
    for rule in rules:
        if finding := rule(replica):
            if ranks > 1 and finding.flag in _OF_EACH_ATTENTION_RANK:
                note = f"The flag counts for each of the {ranks} attention ranks."
                finding = replace(finding, advice=f"{finding.advice} {note}")
            yield finding
    if finding := _starved(replica.summary, scheduler):
        yield finding


def _lasts(seconds: float, total: float, share: float) -> bool:
    return seconds >= max(MIN_SECONDS, share * total)


def _power_of_two(at_least: float) -> int:
    return 1 << math.ceil(math.log2(max(1.0, at_least)))


def _fixed_share(summary: StepSummary) -> float | None:
    """Of a step that left a request waiting. None if the steps do not tell."""
    if not summary.fixed_cost + summary.token_cost:
        return None
    return min(1.0, summary.fixed_cost / max(summary.held_step_seconds, 1e-9))


def _queue_evidence(summary: StepSummary, held: float) -> str:
    busy, fixed = busy_seconds(summary), _fixed_share(summary)
    waiting = summary.waiting_seconds / busy
    evidence = f"for {held / busy:.0%} of the time, with {waiting:.1f} waiting on average."
    if fixed is None:
        return evidence
    gain = "is cheap" if fixed >= ROOMY_SHARE else "gains little throughput"
    return f"{evidence} {fixed:.0%} of such a step is fixed cost, so a larger one {gain}."


def _pool_too_small(replica: ReplicaRecord) -> Finding | None:
    """Named even on a full device: a request that has its blocks starts, and is not preempted."""
    spec, summary, held = replica.spec, replica.summary, replica.summary.blocks_seconds
    foremost = is_queueing(summary) and held >= max(_waits(summary))
    if not foremost and held < max(MIN_POOL_SECONDS, HELD_SHARE * busy_seconds(summary)):
        return None
    groups = len(spec.kv_groups)  # the flag counts blocks of all layers, one from each group
    wanted = min(4 * spec.num_blocks, max(2 * spec.num_blocks, 1.25 * summary.peak_blocks))
    return _pool_finding(
        "kv_pool",
        "The KV pool is too small",
        f"Too few of the {spec.num_blocks // groups:,} blocks were free "
        f"{_queue_evidence(summary, held)} Preemptions: {summary.preemptions:.0f}.",
        wanted / groups / spec.attention_ranks,
        held / busy_seconds(summary),
    )


def _is_device_full(replica: ReplicaRecord) -> bool:
    if (fixed := _fixed_share(replica.summary)) is not None:
        return fixed < ROOMY_SHARE
    # With a queue, a pooling model's steps are all of a size, so only their length can tell.
    is_long = replica.summary.held_step_seconds > FULL_STEP_SECONDS
    return is_long and replica.spec.model.pooling is not None


def _limit_too_low(replica: ReplicaRecord) -> Finding | None:
    spec, summary = replica.spec, replica.summary
    longest = max(summary.budget_seconds, summary.cap_seconds)
    others = summary.blocks_seconds, summary.adapter_seconds, summary.encoder_seconds
    if not is_queueing(summary) or longest <= max(others) or _is_device_full(replica):
        return None
    share, evidence = longest / busy_seconds(summary), _queue_evidence(summary, longest)
    each = spec.of_attention_rank()  # as the flags count
    if longest == summary.cap_seconds:
        peak = summary.peak_requests / spec.attention_ranks
        advice = "Let more requests run at once."
        if spec.snapshot_blocks:
            advice += " If the worker's log says that memory limits them, give it more memory."
        return Finding(
            code="sequence_cap",
            title="The sequence cap keeps requests waiting",
            evidence=f"All {spec.max_num_seqs} rows were taken {evidence}",
            advice=advice,
            flag="--max-num-seqs",
            value=min(8 * each.max_num_seqs, _power_of_two(peak)),
            weight=share,
        )
    return Finding(
        code="token_budget",
        title="The token budget keeps requests waiting",
        evidence=f"The budget of {each.max_num_batched_tokens:,} tokens ran out {evidence}",
        advice="Let a step take more tokens.",
        flag="--max-num-batched-tokens",
        value=_power_of_two(4 * each.max_num_batched_tokens),
        weight=share,
    )


def _too_few_slots(replica: ReplicaRecord) -> Finding | None:
    summary, slots = replica.summary, replica.spec.max_loras
    held = summary.adapter_seconds
    if not is_queueing(summary) or held < max(_waits(summary)):
        return None
    return Finding(
        code="adapter_slots",
        title="Requests wait for an adapter slot",
        evidence=f"Other adapters were using its {counted(slots, 'slot')} "
        f"{_queue_evidence(summary, held)}",
        advice="Let a batch have more adapters. Each slot takes its memory from the KV pool.",
        flag="--max-loras",
        value=min(2 * slots, MAX_SLOTS),
        weight=held / busy_seconds(summary),
    )


def _pool_finding(code: str, title: str, evidence: str, blocks: float, weight: float) -> Finding:
    return Finding(
        code=code,
        title=title,
        evidence=evidence,
        advice="Enlarge the pool. On a GPU, raise --gpu-memory-utilization or add a replica.",
        flag="--num-gpu-blocks-override",
        value=math.ceil(blocks),
        weight=weight,
    )


def _prefill_stalls(replica: ReplicaRecord) -> Finding | None:
    summary = replica.summary
    if not _lasts(summary.stalled_seconds, summary.decoding_seconds, STALLED_SHARE):
        return None
    slow, usual = summary.stalled_step_seconds, summary.decode_step_seconds
    # Attention ranks compute side by side, so only the busiest one's tokens take the time.
    budget = replica.spec.of_attention_rank().max_num_batched_tokens
    affordable = (
        min(summary.stalled_step_tokens, budget) * (PREFILL_SLOWDOWN - 1) * usual / (slow - usual)
    )
    share = summary.stalled_seconds / summary.decoding_seconds
    return Finding(
        code="prefill_stalls",
        title="Long prompts stall the running streams",
        evidence=f"A step with {summary.stalled_step_tokens:,.0f} prompt tokens takes "
        f"{slow * 1e3:,.0f} ms and one with none {usual * 1e3:,.1f} ms. "
        f"Streams spent {share:.0%} of their time in the slow ones.",
        advice="Cut prompts into smaller chunks. Their first token will come a little later.",
        flag="--max-num-batched-tokens",
        value=max(32, _power_of_two(affordable)),
        weight=share,
    )


def _prefixes_evicted(replica: ReplicaRecord) -> Finding | None:
    spec, summary = replica.spec, replica.summary
    least = max(8 * spec.model.block_size, EVICTED_SHARE * summary.admitted_tokens)
    if summary.evicted_tokens < least:
        return None
    share = summary.evicted_tokens / summary.admitted_tokens
    finding = _pool_finding(
        "prefixes_evicted",
        "Cached prefixes are evicted before they are reused",
        f"{share:.0%} of prompt tokens had been cached and were computed again. "
        f"{summary.lacking_blocks / len(spec.kv_groups):,.0f} more blocks would have kept them.",
        1.1
        * (spec.num_blocks + summary.lacking_blocks)
        / len(spec.kv_groups)
        / spec.attention_ranks,
        share,
    )
    return _with_a_tier(finding, replica)


def _with_a_tier(finding: Finding, replica: ReplicaRecord) -> Finding:
    """Advises room in a tier in place of a larger pool, if that would have kept the prefixes."""
    if not (kv := replica.spec.kv):
        return finding
    usage, lacking = replica.kv.usage, replica.summary.lacking_blocks
    used, room = usage.host_blocks, kv.host_blocks
    flag, advice = "--kv-offloading-size", "Keep them in host memory"
    if kv.disk_blocks:
        used, room = usage.disk_blocks, kv.disk_blocks
        flag, advice = "--kv-disk-size", "Keep more of them on disk"
    room *= replica.spec.attention_ranks
    if used < FULL_TIER * room:
        why = "Its tiers had room, but failed or were slower than computing."
        return replace(finding, evidence=f"{finding.evidence} {why}")
    if not kv.disk_blocks:
        advice += ", or on a disk with --kv-disk-path"
    gib = max(1.25 * lacking, 2 * room) * kv.block_bytes / 2**30
    advice += ". A larger pool does it too."
    return replace(finding, advice=advice, flag=flag, value=math.ceil(gib))


def _drafts_wasted(replica: ReplicaRecord) -> Finding | None:
    summary = replica.summary
    # The planner drafts ever less when drafts fail, so few of them is a sign too.
    futile = summary.decodes >= 400 and summary.accepted_tokens < 0.02 * summary.decodes
    if not replica.spec.spec_tokens or (summary.drafted_tokens < 100 and not futile):
        return None
    spent = summary.draft_seconds + summary.token_cost * summary.drafted_tokens
    # An accepted token saves its request one step, which the others in that step still need.
    batch = max(1.0, summary.running_seconds / max(busy_seconds(summary), 1e-9))
    saved = summary.accepted_tokens * (summary.fixed_cost / batch + summary.token_cost)
    if not futile and (spent <= saved or not summary.fixed_cost):
        return None
    return Finding(
        code="speculation",
        title="Speculation does not pay",
        evidence=f"{summary.accepted_tokens:,.0f} of {summary.drafted_tokens:,.0f} drafts were "
        f"accepted, beside {summary.decodes:,.0f} tokens decoded. They cost about {spent:.2f} s "
        f"and saved about {saved:.2f} s.",
        advice="If this traffic is typical, turn it off, which frees a draft model's memory.",
        flag="--spec-tokens",
        value=0,
        weight=max(0.0, spent - saved) / max(busy_seconds(summary), 1e-9),
    )


def _starved(summary: StepSummary, scheduler: Record) -> Finding | None:
    if not _lasts(summary.starved_seconds, busy_seconds(summary), STARVED_SHARE):
        return None
    share = summary.starved_seconds / busy_seconds(summary)
    window = scheduler.plan_window  # one that is not set has already grown with the round trip
    deeper = window + 1 if window and window < 4 and scheduler.cpu_share < BUSY_SCHEDULER else None
    described = f"a window of {window}" if window else "a window that follows the round trip"
    return Finding(
        code="starved",
        title="The device waits for plans",
        evidence=f"It was idle for {share:.0%} of the time that it had requests under way, with "
        f"{described} and its scheduler at {scheduler.cpu_share:.0%} of a core.",
        advice="Keep more plans in flight, to cover the round trip."
        if deeper
        else "Give the scheduler a core of its own near its workers, or add a scheduler.",
        flag="--plan-window" if deeper else None,
        value=deeper,
        weight=share,
    )
