"""Refuses a call that is larger than the queue of every replica, since no wait would help it."""

from collections.abc import Sequence

from octavo_core.errors import TooLarge
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.protocol.request import Request
from router.routing.pool import Pool


def check_fits_a_queue(pool: Pool, choices: Sequence[Request]) -> None:
    """All the choices of a prompt go to one replica. Schedulers may differ in their limits."""
    error = None
    for replica in pool.replicas:
        if (error := _too_large(replica.spec, choices)) is None:
            return
    if error:
        raise error


def _too_large(spec: ReplicaSpec, choices: Sequence[Request]) -> TooLarge | None:
    holds, tokens = "a replica's queue holds at most", len(choices[0].prompt)
    if 0 < (most := spec.max_queued_requests) < len(choices):
        return TooLarge("n", f"is {len(choices)}, and {holds} {most} (--max-queued-requests)")
    if 0 < (most := spec.max_queued_tokens) < tokens:
        return TooLarge("prompt", f"has {tokens} tokens, and {holds} {most} (--max-queued-tokens)")
    return None
