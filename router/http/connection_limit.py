"""The limit on HTTP connections, which one API key may fill but cannot use to shut another out."""

import logging
from collections import OrderedDict
from typing import Protocol

from octavo_core.errors import Overloaded
from octavo_core.runtime.open_files import allow_open_files
from octavo_core.settings.router import RouterSettings
from router.keys import ANONYMOUS, NO_KEY, Key

logger = logging.getLogger(__name__)

MAX_OVERFLOW = 1024  # connections past the limit, kept until they can be told so
MAX_ACCEPTS_A_PASS = 16  # of the event loop
OTHER_FILES = 2048  # those, schedulers, Redis and pipes


class Connection(Protocol):
    @property
    def responding(self) -> bool: ...

    def reject(self, error: Exception) -> None: ...


class ConnectionLimiter:
    """The connections of one port. Each counts for the key of its latest request.

    At the limit, a key takes a place from the one that holds most for its weight. The connection
    that loses it finishes any reply, and is then like a new one past the limit.
    """

    def __init__(self, settings: RouterSettings) -> None:
        wanted, others = settings.max_connections, settings.max_grpc_connections + OTHER_FILES
        files = allow_open_files(wanted + others)
        self.limit = min(wanted, files - min(others, files // 4))
        self.read_timeout = settings.request_read_timeout
        cause = "--max-connections" if self.limit == wanted else f"`ulimit -Hn` is {files}"
        if self.limit < wanted:
            logger.info("At most %d HTTP connections will be served: %s.", self.limit, cause)
        self.refusal = Overloaded(
            f"The router holds its limit of {self.limit} connections ({cause}); try again later."
        )
        # A connection holds a file for a few passes before it is counted here, or closed.
        self.accepts_a_pass = min(MAX_ACCEPTS_A_PASS, max(1, files // 256))
        self._most_overflow = min(MAX_OVERFLOW, files // 8)
        self._served: dict[Connection, Key] = {}
        self._by_key: dict[Key, OrderedDict[Connection, None]] = {}  # the idle ones first
        self._overflow: dict[Connection, None] = {}  # oldest first
        self._finishing: set[Connection] = set()  # these have lost their places during a reply

    def enter(self, connection: Connection) -> None:
        """The newest is always read: it may be a probe, or of a key that holds little."""
        if len(self._served) < self.limit:
            self._count_as_served(connection, NO_KEY)
            self.rest(connection)
            return
        self._overflow[connection] = None
        if len(self._overflow) + len(self._finishing) > self._most_overflow:
            oldest = next(iter(self._overflow))
            self.leave(oldest)
            oldest.reject(self.refusal)

    def admit(self, connection: Connection, key: Key) -> bool:
        """Whether the request whose headers it has just read may be served."""
        has_room = connection in self._served or len(self._served) < self.limit
        if not (has_room or self._make_room(key)):
            return False
        self.leave(connection)
        self._count_as_served(connection, key)
        return True

    def rest(self, connection: Connection) -> None:
        """It has no reply under way."""
        if key := self._served.get(connection):
            self._by_key[key].move_to_end(connection, last=False)
        elif connection in self._finishing:
            self._finishing.remove(connection)
            self._overflow[connection] = None

    def leave(self, connection: Connection) -> None:
        self._overflow.pop(connection, None)
        self._finishing.discard(connection)
        if key := self._served.pop(connection, None):
            del self._by_key[key][connection]
            if not self._by_key[key]:
                del self._by_key[key]

    def _count_as_served(self, connection: Connection, key: Key) -> None:
        self._served[connection] = key
        self._by_key.setdefault(key, OrderedDict())[connection] = None

    def _make_room(self, key: Key) -> bool:
        def left_to(other: Key) -> float:
            return (len(self._by_key[other]) - 1) / other.weight

        if key in (NO_KEY, ANONYMOUS):
            return False
        largest = max(self._by_key, key=left_to)
        if left_to(largest) <= len(self._by_key.get(key, ())) / key.weight:
            return False
        loser = next(iter(self._by_key[largest]))
        if loser.responding and len(self._finishing) >= self._most_overflow // 2:
            return False
        self.leave(loser)
        self._finishing.add(loser)
        if not loser.responding:
            self.rest(loser)
        return True
