"""What the worker's step loop and `LLM` need from whatever runs plans. It imports no torch."""

from typing import Protocol

from octavo_core.protocol.adapters import AdapterReply
from octavo_core.protocol.plan import AdapterLoad, Plan, StepResult
from octavo_core.protocol.replica import ReplicaSpec


class LaunchedStep(Protocol):
    """A plan that has been launched."""

    def done(self) -> bool:
        """Whether `result` would return without waiting."""

    def result(self) -> StepResult:
        """Wait for the step. Call it once for each step, in the order of launch."""


class AdapterStore(Protocol):
    """A replica's LoRA adapters outside their slots. Any thread may call it, beside the steps.

    It blocks while it works on files, and reports a failure in its reply.
    """

    def read(self, path: str, *, trusted: bool) -> AdapterReply:
        """Hold the adapter at a path, which must be in an allowed place unless it is `trusted`."""

    def fetch(self, load: AdapterLoad) -> AdapterReply:
        """Let plans carry this load, until the next fetch for its slot."""

    def drop(self, digest: str) -> None:
        """Undo one `read` that found this adapter."""


class Engine(Protocol):
    """A loaded replica, driven from one thread. An exception from it means that it is broken."""

    @property
    def spec(self) -> ReplicaSpec:
        """Its limits. The id is a readable stem, which each attachment makes unique."""

    @property
    def tokenizer_bundle(self) -> bytes:
        """What `Tokenizer` is built from; empty when the model serves token ids only."""

    @property
    def adapters(self) -> AdapterStore | None:
        """None without --enable-lora."""

    def launch(self, plan: Plan) -> LaunchedStep:
        """Start a plan. Earlier steps need not have been read; plan numbers may restart."""

    def check(self) -> None:
        """Raise if the replica has broken while idle, as when one of its ranks has died."""

    def close(self) -> None:
        """Free the device and end any processes it started."""
