"""A limit that one key may fill, but cannot use to shut another out."""

from typing import Protocol

# Keys within their share are let past the limit, up to this many times it in all.
OVERSHOOT = 2


class Key(Protocol):
    @property
    def tenant(self) -> str: ...

    @property
    def weight(self) -> float: ...


class SharedLimit:
    """At the limit, a key is refused only if it would hold more than its share by weight.

    Nothing that was admitted is thrown out. The total comes back under the limit as the keys that
    are over their shares finish what they hold.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = 0
        # Of the tenants that hold any.
        self._held: dict[str, int] = {}
        self._weights: dict[str, float] = {}

    def has_room(self, key: Key, amount: int) -> bool:
        if self.total + amount <= self.limit:
            return True
        held = self._held.get(key.tenant, 0)
        others = sum(weight for tenant, weight in self._weights.items() if tenant != key.tenant)
        share = self.limit * (key.weight / (key.weight + others))
        # Half of what the others have left, so that there is some for the next key too.
        room = OVERSHOOT * self.limit - (self.total - held)
        return held + amount <= min(max(1, min(share, room / 2)), room)

    def add(self, key: Key, amount: int) -> None:
        """A negative amount gives back."""
        self.total += amount
        if held := self._held.get(key.tenant, 0) + amount:
            self._held[key.tenant], self._weights[key.tenant] = held, key.weight
        elif amount:
            del self._held[key.tenant], self._weights[key.tenant]
