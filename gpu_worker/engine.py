"""What the worker's step loop and `LLM` need from whatever runs plans. It imports no torch."""

from collections.abc import Callable
from typing import Protocol

from octavo_core.protocol.adapters import AdapterReply
from octavo_core.protocol.images import ImageFile, ImageReply
from octavo_core.protocol.kv_transfer import KVQuery, KVReport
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


class ImageStore(Protocol):
    """A replica's images on their way to its vision tower. Any thread may call it."""

    def prepare(self, file: ImageFile) -> ImageReply:
        """Decode and resize an image, which blocks. A failure is reported in the reply.

        The pixels are kept while there is room, so that the step which encodes them need not wait.
        """


class KVConnector(Protocol):
    """A replica's KV beside its steps: its tiers and its peers. Any thread may call it."""

    def attach(self, report: Callable[[KVReport], None]) -> None:
        """Start afresh for a scheduler, while no plan runs. Blocks until earlier loads have ended.

        `report` is called from any thread: first with the inventory and all that the tiers hold,
        and never about an earlier scheduler's queries or loads.
        """

    def ask(self, query: KVQuery) -> None:
        """Returns at once. The answer is reported."""

    def leave(self, seconds: float, awaits_peers: bool) -> None:
        """After the last plan: let peers finish pulling, and save to disk what there is time for.

        If it `awaits_peers`, requests have just moved away, and their pulls may be yet to begin.
        """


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

    @property
    def images(self) -> ImageStore | None:
        """None if the spec has no `encoder`."""

    @property
    def kv_connector(self) -> KVConnector | None:
        """None if the spec has no `kv`."""

    def launch(self, plan: Plan) -> LaunchedStep:
        """Start a plan. Earlier steps need not have been read; plan numbers may restart."""

    def check(self) -> None:
        """Raise if the replica has broken while idle, as when one of its ranks has died."""

    def close(self) -> None:
        """Free the device and end any processes it started."""
