"""A replica's free room, promised to requests that still wait on other replicas.

Every router sees the same free room at the same moment. Each claims it here before it takes a
request out of its queue, so that no more requests move than can start.
"""

from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from octavo_core.protocol.room import Room

# A request may start where it is after all, and then nothing comes for its claim.
CLAIM_SECONDS = 1.0


class Claims:
    def __init__(self) -> None:
        self._claims: deque[tuple[float, int]] = deque()  # when each lapses, and its tokens

    def grant(self, room: Room, tokens: Iterable[int], now: float) -> int:
        """How many requests of these lengths fit beside the earlier claims, from the first on."""
        self._drop_lapsed(now)
        for _, claimed in self._claims:
            room.take(claimed)
        granted = [(now + CLAIM_SECONDS, each) for each in takewhile(room.take, tokens)]
        self._claims += granted
        return len(granted)

    def redeem(self, requests: int, now: float) -> None:
        """So many requests have come, and count in the replica's load from here on."""
        self._drop_lapsed(now)
        for _ in range(min(requests, len(self._claims))):
            self._claims.popleft()

    def _drop_lapsed(self, now: float) -> None:
        while self._claims and self._claims[0][0] <= now:
            self._claims.popleft()
