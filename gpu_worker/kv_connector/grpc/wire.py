"""What both ends of `protos/kv_peer.proto` must agree on, beside its messages."""

from gpu_worker.kv_connector.entries import Shape

ASK = "/octavo.kv_peer.v1.KVPeer/Ask"
PULL = "/octavo.kv_peer.v1.KVPeer/Pull"
LAYOUT_HEADER = "x-octavo-layout-bin"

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
