"""Choices that only a timing on the card can make, such as the size of a tile.

A launcher names its choice for one shape and lists the candidates. `selfcheck/tuning.py` times them
at start. Launchers only look the result up, so nothing is ever timed while a request waits.
"""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, slots=True, eq=False)
class Choice(Generic[T]):
    """Compared by identity, so the function that makes one is cached."""

    name: str  # with the shape that it is for
    candidates: tuple[T, ...]  # the first serves unless another is timed faster


class Choices:
    """What one backend's launchers go by."""

    def __init__(self, processors: int, pipelined: bool, capability: int = 80) -> None:
        self.processors = processors
        self.pipelined = pipelined
        self.capability = capability
        self.converts_float8 = capability >= 89
        pdl = pipelined and capability >= 90
        self.overlap = {"PDL": pdl, "launch_pdl": pdl}  # for a kernel that calls `await_inputs`
        self._made: dict[Choice[Any], Any] = {}

    def __getitem__(self, choice: Choice[T]) -> T:
        made: T = self._made.get(choice, choice.candidates[0])
        return made

    def __setitem__(self, choice: Choice[T], candidate: T) -> None:
        self._made[choice] = candidate

    def stages(self, wanted: int) -> int:
        return wanted if self.pipelined else 1
