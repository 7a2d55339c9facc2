"""What both ends of `protos/kv_peer.proto` must agree on, beside its messages."""

import hmac
from typing import Any, Literal

from gpu_worker.kv_connector.entries import Shape

ASK = "/octavo.kv_peer.v1.KVPeer/Ask"
PULL = "/octavo.kv_peer.v1.KVPeer/Pull"
LAYOUT_HEADER = "x-octavo-layout-bin"
_PROOF_HEADER = "x-octavo-proof-bin"

MAX_NAMES = 16384  # in one call; a caller with more makes several
MAX_REQUEST_BYTES = MAX_NAMES * 128
MAX_CALL_SECONDS = 600.0
WAIT_SECONDS = 0.1  # for the first name of a question that `waits`


def describe(shape: Shape) -> bytes:
    """The layout as a call shows it. The sizes are there so that a refusal can be understood."""
    return (
        f"{shape.layout} (groups: {shape.groups}, bytes a block: {shape.block_bytes}, "
        f"blocks a snapshot: {shape.snapshot_blocks})"
    ).encode()


class Proof:
    """What one end shows in its headers, to prove that it knows --internal-token.

    The token itself is not sent, since anything may by now listen at a departed peer's address.
    Having no token counts as having an empty one.
    """

    def __init__(self, token: str | None, end: Literal["puller", "holder"]) -> None:
        self._digest = hmac.digest((token or "").encode(), f"KV {end}".encode(), "sha256")
        self.header = _PROOF_HEADER, self._digest

    def is_in(self, metadata: Any) -> bool:
        return hmac.compare_digest(dict(metadata or ()).get(_PROOF_HEADER, b""), self._digest)
