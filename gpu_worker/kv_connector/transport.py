"""How KV travels between ranks of different replicas. The receiver always pulls."""

from collections.abc import Generator, Sequence
from typing import Protocol

from gpu_worker.kv_connector.entries import Bytes, Key
from octavo_core.protocol.kv_transfer import Tiers

NO_TRANSPORT = "this worker has no transport to its peers"


class PeerFailed(Exception):
    """A peer is gone, too slow, of another layout, or has refused. The message says which."""


class Holder(Protocol):
    """What a rank offers its peers, from all of its tiers. Any thread may call it."""

    def holdings(self, names: Sequence[bytes], wait_seconds: float = 0.0) -> Tiers:
        """As in `KVHoldings`. It waits so long for the first name, if it has no entry of that."""

    def read(self, keys: Sequence[Key], into: Sequence[Bytes]) -> list[bool]:
        """Fill a buffer for each key. False where it has none, or lost it during the copy."""


class Transport(Protocol):
    """Any thread may call it. Its calls block, and raise `PeerFailed`."""

    def serve(self, holder: Holder) -> str | None:
        """Let peers read, if that is allowed. Returns the address to give them."""

    def ask(self, peer: str, names: Sequence[bytes], waits: bool) -> Tiers:
        """The peer's `holdings`."""

    def pull(
        self, peer: str, keys: Sequence[Key], seconds: float
    ) -> Generator[list[tuple[int, Bytes]], None, None]:
        """Batches of the entries that the peer has, each whole, by their places in `keys`.

        A batch is valid until the next is asked for. While nothing arrives, empty ones come every
        few milliseconds, so that the caller can close the generator, which ends the transfer.
        """

    def wait_until_quiet(self, quiet_seconds: float, most_seconds: float) -> None:
        """Until no peer has asked or pulled for a while."""

    def close(self) -> None:
        """Stop serving, and fail the calls under way."""
