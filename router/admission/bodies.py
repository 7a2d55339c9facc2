"""A bound on the bodies of all open requests together, since each alone may be large."""

from types import TracebackType

from octavo_core.errors import Overloaded
from octavo_core.runtime.shared_limit import SharedLimit
from router.keys import Key

MAX_OPEN_BODY_BYTES = 512 * 2**20
SMALL_BODY_BYTES = 16_384  # never refused or counted: the number of requests bounds these


class OpenBody:
    """Counts a body as it arrives, and until the `with` block ends."""

    __slots__ = ("_held", "_key", "_limit", "_size")

    def __init__(self, limit: SharedLimit, key: Key) -> None:
        self._limit = limit
        self._key = key
        self._size = self._held = 0

    def __enter__(self) -> "OpenBody":
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._limit.add(self._key, -self._held)

    @property
    def size(self) -> int:
        return self._size

    def grow(self, size: int) -> None:
        """Raises `Overloaded`."""
        self._size += size
        if not size or self._size <= SMALL_BODY_BYTES:
            return
        if not self._limit.has_room(self._key, more := self._size - self._held):
            raise Overloaded(
                f"The router holds its limit of {self._limit.limit} bytes of request bodies; "
                "try again later."
            )
        self._limit.add(self._key, more)
        self._held = self._size
