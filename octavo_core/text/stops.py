"""Stop strings, found in a stream of text with an Aho-Corasick automaton.

Its state is the longest tail of the text that could still grow into a stop string, which is
exactly the text to hold back. Each character costs constant time on average however many stops
there are, and the outcome does not depend on how the text is cut into pieces.
"""

from collections import deque
from collections.abc import Iterable


class StopStrings:
    """The automaton. A state is a prefix of some stop string; state 0 is the empty one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self.edges: list[dict[str, int]] = [{}]
        self.depth = [0]  # the prefix's length
        self.matched = [0]  # the length of the longest stop string that ends the prefix
        for stop in stops:
            self._add(stop)
        self._fallback = [0] * len(self.edges)  # the prefix's longest tail that is also a state
        queue = deque(self.edges[0].values())
        while queue:
            parent = queue.popleft()
            for char, state in self.edges[parent].items():
                tail = self._fallback[state] = self.step(self._fallback[parent], char)
                self.matched[state] = self.matched[state] or self.matched[tail]
                queue.append(state)

    def _add(self, stop: str) -> None:
        state = 0
        for depth, char in enumerate(stop, 1):
            if char not in self.edges[state]:
                self.edges[state][char] = len(self.edges)
                self.edges.append({})
                self.depth.append(depth)
                self.matched.append(0)
            state = self.edges[state][char]
        self.matched[state] = len(stop)

    def step(self, state: int, char: str) -> int:
        while state and char not in self.edges[state]:
            state = self._fallback[state]
        return self.edges[state].get(char, 0)


class StopMatcher:
    """One text's way through the automaton. The stop string that is completed first wins."""

    def __init__(self, stops: StopStrings, keep_stop: bool = False) -> None:
        self._stops = stops
        self._keep_stop = keep_stop
        self._state = 0
        self._held = ""
        self.found: str | None = None

    def feed(self, piece: str, may_stop: bool = True) -> str:
        """Take more text and return what is now safe to show."""
        stops, state, text = self._stops, self._state, self._held + piece
        if not state and stops.edges[0].keys().isdisjoint(piece):
            return piece  # no stop string starts in it
        for end, char in enumerate(piece, len(self._held) + 1):
            state = stops.step(state, char)
            if may_stop and stops.matched[state]:
                start = end - stops.matched[state]
                self.found, self._held = text[start:end], ""
                return text[: end if self._keep_stop else start]
        safe = len(text) - stops.depth[state]
        self._state, self._held = state, text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """At the end of the text, a near miss is text like any other."""
        held, self._held = self._held, ""
        return held
