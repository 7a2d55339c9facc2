"""The bounds of the queue, and whose requests are refused when it is full.

One API key may fill an empty queue, but it cannot lock the others out. A prompt that finds the
queue full takes the place of the newest prompts of the key that holds most of it. It may do so
only while that key holds at least as much as its own would with it, so that one huge prompt
cannot push everybody else out.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from scheduler_svc.core.request_state import RequestState

Prompt = Sequence[RequestState]  # its choices


class Refusal(NamedTuple):
    states: Sequence[RequestState]
    reason: str


class _Usage:
    """Requests and tokens in the queue, by tenant."""

    def __init__(self, requests: Counter[str], tokens: Counter[str]) -> None:
        self.requests, self.tokens = requests, tokens

    def change(self, state: RequestState, sign: int) -> None:
        tenant = state.request.tenant
        self.requests[tenant] += sign
        self.tokens[tenant] += sign * state.num_tokens
        if not self.requests[tenant]:
            del self.requests[tenant], self.tokens[tenant]


class QueueLimits:
    def __init__(self, max_requests: int, max_tokens: int) -> None:
        self._max_requests = max_requests
        self._max_tokens = max_tokens
        self._usage = _Usage(Counter(), Counter())
        self.tokens = 0
        # By tenant, oldest first: the prompts of which no choice has started, by arrival.
        self._unstarted: defaultdict[str, dict[int, Prompt]] = defaultdict(dict)

    def add(self, state: RequestState) -> None:
        self._usage.change(state, 1)
        self.tokens += state.num_tokens

    def remove(self, state: RequestState) -> None:
        self._usage.change(state, -1)
        self.tokens -= state.num_tokens
        tenant = state.request.tenant
        self._unstarted[tenant].pop(state.arrival, None)
        if not self._unstarted[tenant]:
            del self._unstarted[tenant]

    def refusal(self, prompt: Prompt) -> Refusal | None:
        """Who must leave, now that every choice of a new prompt has been added."""
        # A stream that is being resumed was admitted once, and its client has half an answer.
        if any(state.output for state in prompt):
            return None
        tenant = prompt[0].request.tenant
        self._unstarted[tenant][prompt[0].arrival] = prompt
        if not (exceeded := self._exceeded(self._usage, prompt)):
            return None
        return Refusal(self._displace(prompt) or prompt, exceeded[1])

    def _exceeded(self, usage: _Usage, prompt: Prompt) -> tuple[Counter[str], str] | None:
        """A limit that is exceeded: what each tenant holds of it, and the error."""
        if (requests := usage.requests.total()) == len(prompt):
            return None  # waiting would never help against an empty queue
        full = "the queue is at its limit of"
        if requests > self._max_requests:
            return usage.requests, f"{full} {self._max_requests} (--max-queued-requests)"
        if usage.tokens.total() > self._max_tokens:
            return usage.tokens, f"{full} {self._max_tokens} tokens (--max-queued-tokens)"
        return None

    def _displace(self, prompt: Prompt) -> list[RequestState]:
        """The requests of other tenants whose leaving makes room; none if that cannot be done."""
        own = prompt[0].request.tenant
        usage = _Usage(self._usage.requests.copy(), self._usage.tokens.copy())
        newest: dict[str, Iterator[Prompt]] = {
            tenant: reversed(prompts.values())
            for tenant, prompts in self._unstarted.items()
            if tenant != own
        }
        displaced: list[RequestState] = []
        while exceeded := self._exceeded(usage, prompt):
            held = exceeded[0]
            largest = max(newest, key=held.__getitem__, default=None)
            if largest is None or held[largest] < held[own]:
                return []
            if (choices := next(newest[largest], None)) is None:
                del newest[largest]
                continue
            displaced += choices
            for state in choices:
                usage.change(state, -1)
        return displaced
