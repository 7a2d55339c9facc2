"""The worker's Prometheus metrics: its device's time, as the device saw it."""

from prometheus_client import Counter, Gauge, Histogram

from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.replica import ReplicaSpec
from octavo_core.runtime.metrics import SECONDS, new_registry


class WorkerMetrics:
    def __init__(self) -> None:
        self.registry = registry = new_registry()
        self.attached = Gauge(
            "octavo:worker_attached", "1 while attached to a scheduler.", registry=registry
        )
        self.moves = Counter(
            "octavo:worker_moves", "Moves to a scheduler with fewer replicas.", registry=registry
        )
        self.failures = Counter(
            "octavo:worker_request_failures", "Requests that failed here.", registry=registry
        )
        self._step = Histogram(
            "octavo:worker_step_seconds",
            "A step's device time.",
            buckets=SECONDS,
            registry=registry,
        )
        self._idle = Counter(
            "octavo:worker_idle_seconds", "Time between steps, for any reason.", registry=registry
        )
        self._step_downs = Gauge(
            "octavo:worker_kernel_step_downs",
            "Kernels, or replay, that failed their check at start and gave way to a slower form.",
            registry=registry,
        )

    def describe(self, spec: ReplicaSpec) -> None:
        self._step_downs.set(len(spec.step_downs))

    def observe(self, result: StepResult, steps: int) -> None:
        if len(result.counts):  # else its plan only released rows
            for _ in range(steps):
                self._step.observe(result.device_seconds / steps)
        self._idle.inc(max(0.0, result.idle_seconds))
