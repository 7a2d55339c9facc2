"""What one attention rank keeps of encoded images, and the changes that its next plan carries.

A request *opens* an image with the first chunk that reads it. That takes room for all of it, and
pins it until the request has read its last piece. So a request that waits for room pins nothing,
and one that pins an image needs no more room to finish it: there is no deadlock. Those that wait
open theirs in turn, so small images cannot starve a large one.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from octavo_core.protocol.images import EncoderChanges, EncoderSpec, ImageFile, ImagePiece
from scheduler_svc.core.images.pieces import Piece
from scheduler_svc.core.request_state import RequestState

MAX_FILE_BYTES = 512 << 20  # a rank keeps each image's file too, in host memory


@dataclass(slots=True)
class _Image:
    tokens: int
    file_bytes: int
    encoded: set[int] = field(default_factory=set)  # the numbers of pieces


class EncoderCache:
    def __init__(self, spec: EncoderSpec) -> None:
        self.tokens = self._file_bytes = 0
        self._spec = spec
        self._images: dict[bytes, _Image] = {}  # least recently used first
        self._open: dict[RequestState, bytes] = {}
        self._line: dict[RequestState, None] = {}  # running requests that wait to open an image
        # Of the plan being made.
        self._read: set[bytes] = set()
        self._released: list[bytes] = []
        self._added: list[ImageFile] = []
        self._encoded: list[ImagePiece] = []
        self._spent = 0

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._images

    def has_piece(self, piece: Piece) -> bool:
        image = self._images.get(piece.image.digest)
        return image is not None and piece.number in image.encoded

    # ---- Images ----

    def has_open(self, state: RequestState) -> bool:
        return state in self._open

    def can_open(self, state: RequestState, file: ImageFile, tokens: int) -> bool:
        if next(iter(self._line), state) is not state:
            return False
        if file.digest in self._images:
            return True
        pinned = [self._images[digest] for digest in self._pinned()]
        file_bytes = len(file.data) + sum(each.file_bytes for each in pinned)
        return self._holds(tokens + sum(each.tokens for each in pinned), file_bytes)

    def wait_to_open(self, state: RequestState) -> None:
        self._line[state] = None

    def open(
        self, state: RequestState, file: ImageFile, tokens: int, wanted: Container[bytes]
    ) -> None:
        """`wanted` are those that running requests have yet to reach. They are evicted last."""
        if (image := self._images.pop(file.digest, None)) is None:
            self.tokens += tokens
            self._file_bytes += len(file.data)
            if not self._holds(self.tokens, self._file_bytes):
                self._evict(wanted)
            image = _Image(tokens, len(file.data))
            self._added.append(file)
        self._images[file.digest] = image
        self._open[state] = file.digest
        self._line.pop(state, None)

    def close(self, state: RequestState) -> None:
        """It has read its image, or runs no more."""
        self._open.pop(state, None)
        self._line.pop(state, None)

    def release(self, digest: bytes) -> None:
        """Even a pinned one, between plans. Its readers then open it again."""
        if image := self._images.pop(digest, None):
            self.tokens -= image.tokens
            self._file_bytes -= image.file_bytes
            self._released.append(digest)
            self._open = {state: each for state, each in self._open.items() if each != digest}

    def _pinned(self) -> set[bytes]:
        """A plan releases images before its entries read any."""
        return self._read.union(self._open.values())

    def _holds(self, tokens: int, file_bytes: int) -> bool:
        return tokens <= self._spec.cache_tokens and file_bytes <= MAX_FILE_BYTES

    def _evict(self, wanted: Container[bytes]) -> None:
        pinned = self._pinned()
        for digest in sorted(self._images, key=wanted.__contains__):
            if self._holds(self.tokens, self._file_bytes):
                return
            if digest not in pinned:
                self.release(digest)

    # ---- Pieces ----

    def can_encode(self, piece: Piece) -> bool:
        return not self._spent or self._spent + piece.length <= self._spec.step_tokens

    def read(self, piece: Piece) -> bool:
        """The plan being made reads a piece of an open image. Returns whether it encodes it."""
        self._read.add(digest := piece.image.digest)
        if self.has_piece(piece):
            return False
        self._images[digest].encoded.add(piece.number)
        self._encoded.append(ImagePiece(digest=digest, index=piece.number))
        self._spent += piece.length
        return True

    def take_changes(self, attention_rank: int) -> Sequence[EncoderChanges]:
        """For the plan that is being sent: one, or none if nothing has changed."""
        self._read.clear()
        if not (self._released or self._encoded):
            return ()
        changes = EncoderChanges(
            attention_rank=attention_rank,
            released=tuple(self._released),
            added=tuple(self._added),
            encoded=tuple(self._encoded),
        )
        self._released, self._added, self._encoded, self._spent = [], [], [], 0
        return [changes]
