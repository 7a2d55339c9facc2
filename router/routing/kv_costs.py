"""How quickly a replica gets KV each way, as the router takes it to be, and from whom it can.

Load reports give measured rates, and a way is measured only when it is used. So one that has not
been measured is assumed to beat computing. One that has lost to computing is assumed to win
narrowly once its figure is old: it is then tried, and measured again. A pull that fails keeps a
request waiting and may leave the figure as it was, so a trial of pulls also ends by count.
"""

import math
from typing import Protocol

from octavo_core.protocol.kv_transfer import FAILED_RATE, PROBE_EVERY, Handover, KVRates, KVSource
from octavo_core.protocol.replica import ReplicaSpec

PULL_SECONDS = 0.005  # for a pull of any size: a question, a request and their answers

# Until they are measured.
ASSUMED_COMPUTE = 5000.0  # tokens a second
ASSUMED_BYTES = {"host": 4e9, "disk": 1e9, "peer": 5e8}  # a second
NARROW_WIN = 1.5  # times the rate of computing
STALE_SECONDS = 30.0

_UNMEASURED = KVRates()


class RateEstimator:
    """Makes one replica's reports into rates that are never 0."""

    def __init__(self, spec: ReplicaSpec) -> None:
        block_bytes = spec.kv.block_bytes * len(spec.kv_groups) if spec.kv else 0
        self._token_bytes = max(1.0, block_bytes / spec.model.block_size)
        self._measured = dict.fromkeys(ASSUMED_BYTES, 0.0)
        self._measured_at = dict.fromkeys(ASSUMED_BYTES, 0.0)
        self._trial_pulls = 0

    def note_pull(self, now: float) -> None:
        if now - self._measured_at["peer"] <= STALE_SECONDS:
            self._trial_pulls = 0
            return
        self._trial_pulls += 1
        # The replica has by then made one. If no peer answers, one is trial enough.
        if self._trial_pulls >= PROBE_EVERY or self._measured["peer"] <= FAILED_RATE:
            self._measured_at["peer"], self._trial_pulls = now, 0

    def estimate(self, reported: KVRates | None, now: float) -> KVRates:
        reported = reported or _UNMEASURED
        compute = _if_sane(reported.compute) or ASSUMED_COMPUTE
        rates = {}
        for way, assumed_bytes in ASSUMED_BYTES.items():
            if (rate := _if_sane(getattr(reported, way))) != self._measured[way]:
                self._measured[way], self._measured_at[way] = rate, now
            if not rate:
                rate = max(assumed_bytes / self._token_bytes, NARROW_WIN * compute)
            elif now - self._measured_at[way] > STALE_SECONDS:
                rate = max(rate, NARROW_WIN * compute)
            rates[way] = rate
        return KVRates(compute=compute, **rates)


def _if_sane(rate: float) -> float:
    return rate if 0 < rate < math.inf else 0.0


def can_pull(destination: ReplicaSpec, source: ReplicaSpec) -> bool:
    """Whether the source serves KV that the destination can use, and is another worker."""
    ours, theirs = destination.kv, source.kv
    if ours is None or theirs is None or not theirs.addresses:
        return False
    return ours.layout == theirs.layout and ours.addresses != theirs.addresses


class _HasSpec(Protocol):
    spec: ReplicaSpec


def source_of(replica: _HasSpec, handover: Handover) -> KVSource:
    """How a request names a replica that `can_pull` has allowed."""
    spec = replica.spec
    assert spec.kv is not None
    return KVSource(replica_id=spec.id, addresses=spec.kv.addresses, handover=handover)
