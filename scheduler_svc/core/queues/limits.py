"""The bounds of the queue, and whose requests are refused when it is full.

One API key may fill an empty queue, but it cannot lock the others out. When a new prompt finds the
queue full, the key that holds most of it sheds its last prompts of which no choice has started.
If the new prompt's own turn comes, it alone is refused, so one huge prompt pushes nobody out.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

from scheduler_svc.core.request_state import RequestState

Prompt = Sequence[RequestState]  # its choices
Limit = Literal["requests", "tokens"]
Reason = Literal["queue_full", "shed"]  # on arrival, or after it had a place

# Preempted and resumed requests cannot be shed. Where they fill the queue, it stretches to this
# many times its limits for the keys that hold less.
MAX_STRETCH = 2


class Refusal(NamedTuple):
    states: Sequence[RequestState]
    error: str


class _Usage(NamedTuple):
    """Of the queue, by tenant."""

    requests: Counter[str]
    tokens: Counter[str]

    def change(self, tenant: str, requests: int, tokens: int) -> None:
        self.requests[tenant] += requests
        self.tokens[tenant] += tokens
        if not self.requests[tenant]:
            del self.requests[tenant], self.tokens[tenant]

    def of(self, limit: Limit) -> Counter[str]:
        return self.requests if limit == "requests" else self.tokens


class QueueLimits:
    def __init__(
        self,
        max_requests: int,
        max_tokens: int,
        last_first: Callable[[str], Iterator[RequestState]],
    ) -> None:
        """`last_first` gives a tenant's waiting requests, in the order in which they are shed."""
        self.tokens = 0  # a prompt counts once, however many of its choices wait
        self.refused: Counter[tuple[Reason, Limit]] = Counter()  # requests
        self._most: dict[Limit, int] = {"requests": max_requests, "tokens": max_tokens}
        self._last_first = last_first
        self._usage = _Usage(Counter(), Counter())
        # By arrival: how many choices wait, and the prompts of which none has started.
        self._choices: Counter[int] = Counter()
        self._unstarted: dict[int, Prompt] = {}

    def add(self, state: RequestState) -> None:
        self._change(state, 1)
        self._choices[state.arrival] += 1

    def remove(self, state: RequestState) -> None:
        self._choices[state.arrival] -= 1
        if not self._choices[state.arrival]:
            del self._choices[state.arrival]
        self._change(state, -1)
        self._unstarted.pop(state.arrival, None)

    def refusal(self, prompt: Prompt, *, limited: bool) -> Refusal | None:
        """Who must leave, now that every choice of a new prompt has been added.

        Nobody if it is not `limited`, though a later prompt may then shed it.
        """
        # A stream that is being resumed was admitted once, and its client has half an answer.
        if any(state.output for state in prompt):
            return None
        self._unstarted[prompt[0].arrival] = prompt
        if not limited or not (limit := self._exceeded(self._usage, prompt)):
            return None
        if not (leaving := self._choose(prompt)):
            return None
        self.refused["queue_full" if leaving is prompt else "shed", limit] += len(leaving)
        full = f"the queue is at its limit of {self._most[limit]} {limit}"
        return Refusal(leaving, f"{full} (--max-queued-{limit})")

    def _change(self, state: RequestState, sign: int) -> None:
        tokens = len(state.output) if state.arrival in self._choices else state.num_tokens
        self._usage.change(state.request.tenant, sign, sign * tokens)
        self.tokens += sign * tokens

    def _exceeded(self, usage: _Usage, prompt: Prompt, stretch: int = 1) -> Limit | None:
        if usage.requests.total() == len(prompt):
            return None  # waiting would never help against an empty queue
        over = (
            each for each, most in self._most.items() if usage.of(each).total() > most * stretch
        )
        return next(over, None)

    def _choose(self, prompt: Prompt) -> Sequence[RequestState]:
        """The requests whose leaving makes room for a new prompt, or else that prompt itself."""
        own = prompt[0].request.tenant
        usage = _Usage(self._usage.requests.copy(), self._usage.tokens.copy())
        # Its own key comes first, and so loses a tie.
        sheddable = {tenant: self._sheddable(tenant) for tenant in (own, *usage.requests)}
        shed: list[RequestState] = []
        stretch = 1
        while limit := self._exceeded(usage, prompt, stretch):
            largest = max(sheddable, key=usage.of(limit).__getitem__)
            if (choices := next(sheddable[largest], None)) is prompt:
                return prompt
            if choices:
                shed += choices
                usage.change(largest, -len(choices), -choices[0].num_tokens)
            else:
                del sheddable[largest]
                stretch = MAX_STRETCH
        return shed

    def _sheddable(self, tenant: str) -> Iterator[Prompt]:
        for state in self._last_first(tenant):
            if (prompt := self._unstarted.get(state.arrival)) and state is prompt[-1]:
                yield prompt
