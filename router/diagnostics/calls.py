"""Findings about the calls that this router failed or turned away."""

from collections import Counter
from collections.abc import Iterator

from router.diagnostics.finding import Finding, Severity, counted
from router.diagnostics.snapshot import FleetSnapshot
from router.metrics import HISTORY_SECONDS

# By the `reason` of octavo:request_failure_total. Any other is a fault in the call itself.
FAILED = ("RequestFailed", "Unavailable")
OVERLOADED, RATE_LIMITED, CANCELLED = "Overloaded", "RateLimited", "Cancelled"
_NOT_REJECTED = {*FAILED, OVERLOADED, RATE_LIMITED, CANCELLED}
# Bad calls are the callers' affair, until there are this many and they outnumber the good ones.
MIN_REJECTED = 5
# Failures are an outage from this share of the calls.
OUTAGE_SHARE = 0.05


def check_calls(snapshot: FleetSnapshot, *, queueing: bool) -> Iterator[Finding]:
    """`queueing` is whether a finding already says why requests wait."""
    seconds = min(snapshot.seconds, HISTORY_SECONDS)
    recent = [second for second in snapshot.history if second.time + 1 > snapshot.now - seconds]
    reasons = sum((Counter(second.failures) for second in recent), Counter[str]())
    finished = sum(second.finished for second in recent)
    tail = f"in the last {seconds:g} s, beside {finished:,} that finished"
    failed = Counter({reason: reasons[reason] for reason in FAILED if reasons[reason]})
    rejected = Counter({reason: n for reason, n in reasons.items() if reason not in _NOT_REJECTED})
    if failed:
        yield _failures(failed, finished, tail, snapshot)
    if refused := reasons[OVERLOADED]:
        yield Finding(
            code="refusals",
            severity=Severity.WARNING,
            title="Calls are refused as overload",
            evidence=f"This router refused {counted(refused, 'call')} {tail}.",
            advice="The queues are full. The advice on tuning below says why."
            if queueing
            else "No queue lasted long, so let bursts wait: raise --max-open-requests, or the "
            "scheduler's --max-queued-requests and --max-queued-tokens.",
            weight=refused / (refused + finished),
        )
    if limited := reasons[RATE_LIMITED]:
        yield Finding(
            code="rate_limited",
            severity=Severity.NOTICE,
            title="Keys are at their rate limits",
            evidence=f"This router refused {counted(limited, 'call')} for that {tail}.",
            advice="The router's log and octavo:key_failures_total name the keys.",
            flag="--api-keys-file",
            weight=limited / (limited + finished),
        )
    if rejected.total() >= max(MIN_REJECTED, finished + 1):
        yield _rejections(rejected, finished, tail)


def _failures(failed: Counter[str], finished: int, tail: str, snapshot: FleetSnapshot) -> Finding:
    share = failed.total() / (failed.total() + finished)
    return Finding(
        code="failures",
        severity=Severity.OUTAGE if share >= OUTAGE_SHARE else Severity.WARNING,
        title="Calls fail through no fault of their own",
        evidence=f"This router failed {counted(failed.total(), 'call')} {tail} "
        f"({_by_reason(failed)}).",
        advice="The router's log has each one's reason and request id.",
        replicas=snapshot.failing_replicas,
        weight=share,
    )


def _rejections(rejected: Counter[str], finished: int, tail: str) -> Finding:
    return Finding(
        code="rejected",
        severity=Severity.WARNING,
        title="Most calls are rejected",
        evidence=f"This router rejected {counted(rejected.total(), 'call')} {tail} "
        f"({_by_reason(rejected)}).",
        advice="Check the clients' key, model name and fields. The router's log names the "
        "route and the key of each.",
        weight=rejected.total() / (rejected.total() + finished),
    )


def _by_reason(counts: Counter[str]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in counts.most_common())
