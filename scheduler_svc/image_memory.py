"""A bound on the image files that a scheduler holds, which its limits on tokens say nothing of."""

from collections.abc import Sequence
from dataclasses import dataclass

from octavo_core.protocol.request import Request
from octavo_core.runtime.shared_limit import SharedLimit


@dataclass(slots=True)
class HeldImages:
    """The files of one prompt, which its choices share, or one on its way to be expanded."""

    limit: SharedLimit
    tenant: str
    weight: float
    size: int
    users: int

    def release(self) -> None:
        self.users -= 1
        if not self.users:
            self.limit.add(self, -self.size)


class ImageMemory:
    def __init__(self, mebibytes: int) -> None:
        self.refusal = f"the scheduler holds its {mebibytes} MiB of images (--max-image-memory)"
        self._limit = SharedLimit(mebibytes << 20)

    @property
    def held_bytes(self) -> int:
        return self._limit.total

    def hold_file(self, tenant: str, size: int) -> HeldImages | None:
        """None if there is no room."""
        return self._hold(HeldImages(self._limit, tenant, 1.0, size, 1), limited=True)

    def hold_prompt(self, choices: Sequence[Request], *, limited: bool) -> HeldImages | None:
        first = choices[0]
        size = sum(len(file.data) for file in first.image_files)
        held = HeldImages(self._limit, first.tenant, first.weight, size, len(choices))
        return self._hold(held, limited=limited)

    def _hold(self, held: HeldImages, *, limited: bool) -> HeldImages | None:
        # Waiting would never help against an empty scheduler.
        if limited and self._limit.total and not self._limit.has_room(held, held.size):
            return None
        self._limit.add(held, held.size)
        return held
