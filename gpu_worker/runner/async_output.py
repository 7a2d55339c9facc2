"""A plan in flight, and how its copies become a `StepResult` once they have arrived."""

from dataclasses import dataclass

import numpy as np

from gpu_worker.batch.layout import ragged
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.batch.step_inputs import StepInputs
from gpu_worker.kernels.step import NO_TOKEN, NOT_DRAFTED, REJECTED
from gpu_worker.platform.copies import Array, Event
from gpu_worker.runner.image_inputs import StepImages
from gpu_worker.sampling.grammar_bitmask import GrammarOutcome
from gpu_worker.sampling.logprobs import OutputLogprobs
from octavo_core.protocol.plan import StepResult
from octavo_core.protocol.request import Logprobs

NOTHING_TO_CHOOSE = (
    "no token can be chosen: the model's logits are not finite, or the request's settings "
    "forbid every token"
)


@dataclass(slots=True, eq=False)
class Timeline:
    """When the device reached each part of a plan."""

    previous_end: Event
    start: Event
    drafted: Event
    end: Event
    encoding: tuple[Event, Event] | None = None  # of images, ahead of `start`

    @property
    def device_seconds(self) -> float:
        return self.end.seconds_since(self.start) + self._encoder_seconds

    @property
    def draft_seconds(self) -> float:
        return 0.0 if self.drafted is self.start else self.drafted.seconds_since(self.start)

    @property
    def idle_seconds(self) -> float:
        return max(self.start.seconds_since(self.previous_end) - self._encoder_seconds, 0.0)

    @property
    def _encoder_seconds(self) -> float:
        return self.encoding[1].seconds_since(self.encoding[0]) if self.encoding else 0.0


@dataclass(slots=True, kw_only=True, eq=False)
class AsyncOutput:
    """A `LaunchedStep`. Its arrays are copies in flight, valid once the timeline has ended."""

    number: int
    request_table: RequestTable
    inputs: StepInputs
    timeline: Timeline
    token_ids: Array  # as in `Results`, entry after entry
    logprobs: OutputLogprobs | None
    prompt_logprobs: dict[int, Logprobs]
    grammars: GrammarOutcome
    images: StepImages | None = None

    def done(self) -> bool:
        tasks = self.grammars.tasks
        return self.timeline.end.reached() and (tasks is None or tasks.done())

    def result(self) -> StepResult:
        self.timeline.end.wait()
        inputs, errors, places = self.inputs, dict[int, str](), 0
        # Copies, since the inputs may serve other plans and the tokens lie in pinned memory.
        counts, drafted = inputs.result_counts.copy(), inputs.drafts.copy()
        token_ids = self.token_ids.copy()
        if token_ids.min(initial=0) < 0:
            counts, token_ids, drafted, errors = self._sort_out()
        if inputs.layout.max_decode_len > 1:
            places, accepted = int((inputs.drafts - drafted).sum()), np.maximum(counts - 1, 0)
            self.request_table.record_accepted(
                inputs.rows, inputs.generations, inputs.drafts, accepted
            )
        return StepResult(
            number=self.number,
            counts=counts,
            token_ids=token_ids,
            drafted=drafted,
            empty_draft_slots=places,
            logprobs=self.logprobs.by_entry(inputs.first_results, counts) if self.logprobs else {},
            prompt_logprobs={entry: _own(part) for entry, part in self.prompt_logprobs.items()},
            errors=errors | self.images.errors() if self.images else errors,
            deferred=sorted(self.grammars.deferred),
            ready_matchers=self.grammars.tasks.result() if self.grammars.tasks else (),
            device_seconds=self.timeline.device_seconds,
            draft_seconds=self.timeline.draft_seconds,
            idle_seconds=self.timeline.idle_seconds,
        )

    def _sort_out(self) -> tuple[Array, Array, Array, dict[int, str]]:
        """The counts, tokens, drafts and errors of results that are not all tokens.

        Of several steps, an entry keeps those before the first in which it broke.
        """
        inputs, results, errors = self.inputs, self.token_ids, dict[int, str]()
        entries, offsets = ragged(inputs.result_counts)

        def count(marked: Array) -> Array:
            return np.bincount(entries[marked], minlength=len(inputs.rows)).astype(np.int32)

        empty = count(results == NOT_DRAFTED)
        counts = inputs.result_counts - empty - count(results == REJECTED)
        for at in np.flatnonzero(results == NO_TOKEN)[::-1].tolist():
            entry, step = entries.item(at), offsets.item(at)
            if entry not in self.grammars.deferred:
                errors[entry] = self.grammars.errors.get((entry, step), NOTHING_TO_CHOOSE)
            if inputs.steps > 1:
                counts[entry] = step
        token_ids = np.maximum(results[offsets < counts[entries]], 0)
        return counts, token_ids, inputs.drafts - empty, errors


def _own(logprobs: Logprobs) -> Logprobs:
    """A copy, so that a caller who keeps it does not keep pinned memory."""
    return Logprobs(logprobs.chosen.copy(), logprobs.top_ids.copy(), logprobs.top.copy())
