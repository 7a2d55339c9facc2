"""The fake engine's grammar matchers. They constrain nothing, but fail on a plan that is wrong."""

from dataclasses import dataclass


@dataclass
class FakeMatcher:
    grammar: str
    tokens: list
    busy: bool = True


class FakeMatchers:
    """`ready()` says whether a task ends with this plan; `slow()`, whether a row is deferred."""

    def __init__(self, ready=lambda: True, slow=lambda: False):
        self.by_id = {}
        self.compiled = []
        self._ready, self._slow = ready, slow
        self._rows = {}  # the matcher of each row that has its masks made ahead, or else None

    def start(self, plan):
        if plan.number == 0:
            self.by_id.clear()
        for task in plan.matcher_tasks:
            if task.grammar:
                assert task.matcher not in self.by_id
                self.compiled.append(task.grammar)
                self.by_id[task.matcher] = FakeMatcher(task.grammar, [])
            elif task.source:
                source = self._idle(task.source)
                self.by_id[task.matcher] = FakeMatcher(source.grammar, list(source.tokens))
            else:
                self._idle(task.matcher).busy = True
            self.by_id[task.matcher].tokens += task.token_ids.tolist()
        for new_request in plan.new_requests:
            self._rows.pop(new_request.row, None)
            if new_request.matcher:
                matcher = self._idle(new_request.matcher)
                assert matcher.tokens == new_request.token_ids[new_request.prompt_len :].tolist()
                self._rows[new_request.row] = matcher if new_request.masks_ahead else None

    def deferred(self, plan, rows):
        """Call it before the entries are computed."""
        entries = []
        for entry, number in enumerate(plan.rows.tolist() if self._rows else ()):
            row = rows[entry]
            if number not in self._rows or row.computed + plan.counts[entry] < len(row.tokens):
                continue
            assert plan.steps == 1
            if matcher := self._rows[number]:
                assert not matcher.busy and not plan.drafts[entry]
                assert matcher.tokens == row.tokens[row.prompt_len :], "a stale mask was used"
            elif len(row.tokens) > row.prompt_len and self._slow():
                entries.append(entry)
        return entries

    def finish(self, plan):
        """The matchers whose tasks end now."""
        for matcher_id in plan.released_matchers:
            del self.by_id[matcher_id]
        ended = [key for key, matcher in self.by_id.items() if matcher.busy and self._ready()]
        for matcher_id in ended:
            self.by_id[matcher_id].busy = False
        return ended

    def _idle(self, matcher_id):
        assert not self.by_id[matcher_id].busy, "a matcher was used while it had a task"
        return self.by_id[matcher_id]
