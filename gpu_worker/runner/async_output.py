"""A step in flight, and how its copies become a `StepResult` once they have arrived."""

from dataclasses import dataclass, field, replace

import numpy as np

from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.platform.copies import Array, Event
from gpu_worker.sampling.sampler import NO_TOKEN
from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.request import Logprobs

NOTHING_TO_CHOOSE = (
    "no token can be chosen: the model's logits are not finite, or the request's settings "
    "forbid every token"
)


@dataclass(slots=True, eq=False)
class Timeline:
    """When the device reached each part of a step."""

    previous_end: Event
    start: Event
    drafted: Event
    end: Event

    @property
    def device_seconds(self) -> float:
        return self.end.seconds_since(self.start)

    @property
    def draft_seconds(self) -> float:
        return self.drafted.seconds_since(self.start)

    @property
    def idle_seconds(self) -> float:
        return self.start.seconds_since(self.previous_end)


@dataclass(slots=True, kw_only=True, eq=False)
class AsyncOutput:
    """A `LaunchedStep`. Its arrays are copies in flight, valid once the timeline has ended."""

    number: int
    request_table: RequestTable
    inputs: StepInputs
    timeline: Timeline
    token_ids: Array = field(default_factory=lambda: np.zeros(0, np.int32))  # by sample
    proposed: Array  # drafts, by entry
    accepted: Array
    logprobs: dict[int, Logprobs] = field(default_factory=dict)  # for all of an entry's samples
    prompt_logprobs: dict[int, Logprobs] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)

    def done(self) -> bool:
        return self.timeline.end.reached()

    def result(self) -> StepResult:
        self.timeline.end.wait()
        inputs = self.inputs
        if inputs.drafts.any():
            self.request_table.record_accepted(
                inputs.rows, inputs.generations, inputs.drafts, self.accepted
            )
        counts = np.minimum(inputs.samples, 1 + self.accepted).astype(np.int32)
        kept = inputs.sample_offsets < counts[inputs.sample_entries]
        broken = inputs.sample_entries[kept & (self.token_ids == NO_TOKEN)]
        return StepResult(
            number=self.number,
            counts=counts,
            token_ids=np.maximum(self.token_ids[kept], 0),
            drafted=self.proposed.copy(),
            empty_draft_slots=int((inputs.drafts - self.proposed).sum()),
            logprobs={e: _own(part.head(counts[e])) for e, part in self.logprobs.items()},
            prompt_logprobs={entry: _own(part) for entry, part in self.prompt_logprobs.items()},
            errors=dict.fromkeys(broken.tolist(), NOTHING_TO_CHOOSE) | self.errors,
            device_seconds=self.timeline.device_seconds,
            draft_seconds=self.timeline.draft_seconds,
            idle_seconds=self.timeline.idle_seconds,
        )


@dataclass(frozen=True, slots=True, eq=False)
class JoinedOutput:
    """The steps of one plan. An entry's tokens end before the first step in which it broke."""

    steps: list[AsyncOutput]

    def done(self) -> bool:
        return self.steps[-1].done()

    def result(self) -> StepResult:
        results = [step.result() for step in self.steps]
        first, errors = results[0], {}
        counts = np.full(len(first.counts), len(results), np.int32)
        for step, result in reversed(list(enumerate(results))):
            errors.update(result.errors)
            counts[list(result.errors)] = step
        token_ids = np.stack([result.token_ids for result in results], axis=1)
        return replace(
            first,
            counts=counts,
            token_ids=token_ids[np.arange(len(results)) < counts[:, None]],
            logprobs={
                entry: Logprobs.join([each.logprobs[entry] for each in results]).head(counts[entry])
                for entry in first.logprobs
            },
            errors=errors,
            device_seconds=self.steps[-1].timeline.end.seconds_since(self.steps[0].timeline.start),
        )


def _own(logprobs: Logprobs) -> Logprobs:
    """A copy, so that a caller who keeps it does not keep pinned memory."""
    return Logprobs(logprobs.chosen.copy(), logprobs.top_ids.copy(), logprobs.top.copy())
