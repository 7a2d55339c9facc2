"""What the worker's step loop and `LLM` need from whatever runs plans. It imports no torch."""

from typing import Protocol

from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import ReplicaSpec


class LaunchedStep(Protocol):
    """A plan that has been launched."""

    def done(self) -> bool:
        """Whether `result` would return without waiting."""

    def result(self) -> StepResult:
        """Wait for the step. Call it once for each step, in the order of launch."""


class Engine(Protocol):
    """A loaded replica, driven from one thread. An exception from it means that it is broken."""

    @property
    def spec(self) -> ReplicaSpec:
        """Its limits. The id is a readable stem, which each attachment makes unique."""

    @property
    def tokenizer_bundle(self) -> bytes:
        """What `Tokenizer` is built from; empty when the model serves token ids only."""

    def launch(self, plan: Plan) -> LaunchedStep:
        """Start a plan. Earlier steps need not have been read; plan numbers may restart."""

    def check(self) -> None:
        """Raise if the replica has broken while idle, as when one of its ranks has died."""

    def close(self) -> None:
        """Free the device and end any processes it started."""
