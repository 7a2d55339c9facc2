"""What is noted of a request as it passes through the router. `router.records` reads it."""

import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from octavo_core.frontend.input_processor import Prepared
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.frontend.phases import PhaseLog

# In order. Together they are a receipt's `prepare_seconds`.
Stage = Literal[
    "read", "parse", "turn", "model", "thread", "fetch", "images", "tokenize", "grammar", "check"
]


class Stages:
    """The stretches of a request's time before it can queue."""

    __slots__ = ("_marks", "arrived")

    def __init__(self) -> None:
        self.arrived = time.monotonic()
        self._marks: list[tuple[Stage, float]] = [("read", self.arrived)]

    def enter(self, stage: Stage) -> None:
        """From any thread."""
        self._marks.append((stage, time.monotonic()))

    def branch(self) -> "Stages":
        """For one prompt of the request, which goes its own way from here."""
        branched = Stages()
        branched.arrived, branched._marks = self.arrived, self._marks.copy()
        return branched

    @property
    def current(self) -> Stage:
        return self._marks[-1][0]

    def seconds(self, until: float) -> dict[Stage, float]:
        seconds: dict[Stage, float] = {}
        for stage, start in reversed(self._marks.copy()):
            if start <= until:
                seconds[stage] = seconds.get(stage, 0.0) + until - start
                until = start
        return dict(reversed(seconds.items()))


class Output(NamedTuple):
    tokens: int
    unread: int
    finish_reason: str | None


class CallTiming:
    """One prompt of a request, with a log for each of its choices once it has been placed."""

    __slots__ = ("_choices", "_outputs", "ended_at", "logs", "prepared", "stages")

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self.prepared: Prepared | None = None
        self.logs: list[PhaseLog] = []
        self.ended_at: float | None = None
        self._choices: Sequence[OutputProcessor] = ()
        self._outputs: list[Output] = []

    def follow(self, prepared: Prepared, choices: Sequence[OutputProcessor]) -> None:
        """A call that starts afresh on a newer model goes on in its unfinished logs."""
        now = time.monotonic()
        running = {at: log for at, log in enumerate(self.logs) if log.stopped_at is None}
        for at, choice in enumerate(choices):
            choice.log = running.get(at) or PhaseLog(self.stages.arrived, now)
        self.logs = [choice.log for choice in choices]
        self.prepared, self._choices = prepared, choices

    def outputs(self) -> list[Output]:
        return self._outputs or [
            Output(len(each.output), each.unread, each.finish_reason) for each in self._choices
        ]

    def end(self) -> None:
        """Lets go of the tokens, since the request's other prompts may run for long."""
        self.ended_at = time.monotonic()
        for log in self.logs:
            log.stop(self.ended_at)
        self._outputs, self._choices = self.outputs(), ()
