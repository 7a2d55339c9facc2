"""Splits a model's reply, as it arrives, into reasoning, content and tool calls.

What has been streamed cannot be taken back. So text that may be a call is held until its name is
known and its arguments begin. From there on it is a call, even if it is cut off; before that, text
that goes wrong or ends is content, exactly as the model wrote it.
"""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from octavo_core.api.events import Event
from octavo_core.chat.reply.calls import CallReader
from octavo_core.chat.reply.event_log import EventLog
from octavo_core.chat.reply.format import ReasoningFormat, ReplyFormat
from octavo_core.chat.reply.pattern import Pattern, trailing_space, words
from octavo_core.chat.reply.reader import Reader, Wait
from octavo_core.chat.reply.schema import Schema


class MessageParser:
    """`tools` has the schema of each tool's arguments.

    With `is_thinking` the prompt has opened the reasoning, and with `is_begun` it ends in the
    middle of a text. Without `parallel`, calls after the first are read and left out.
    """

    def __init__(
        self,
        form: ReplyFormat,
        tools: Mapping[str, Schema],
        *,
        is_thinking: bool = False,
        is_begun: bool = False,
        parallel: bool = True,
        short_ids: bool = False,
    ) -> None:
        self._format = form
        self._reader = Reader()
        self._log = EventLog(parallel=parallel, short_ids=short_ids)
        self._calls = CallReader(self._reader, self._log, tools)
        self._endings = form.endings
        self._steps = self._message(is_thinking, is_begun)

    def feed(self, text: str, *, last: bool = False) -> list[Event]:
        """What this chunk adds to the message, in the order in which it was written."""
        self._reader.extend(text, last=last)
        next(self._steps, None)
        return self._log.take()

    def _message(self, is_thinking: bool, is_begun: bool) -> Wait[None]:
        reader = self._reader
        if is_thinking and self._format.reasoning:
            if not is_begun:
                yield from self._drop_space()
            yield from self._reasoning(self._format.reasoning)
        found = True
        while True:
            while found:
                found = yield from self._part(in_text=False)
            if not (
                yield from reader.copy_until(self._markers(), self._log.add_content, trim=True)
            ):
                return
            start = reader.position
            if not (found := (yield from self._part(in_text=True))) and reader.position == start:
                yield from reader.take_one()
                self._log.add_content(reader.release())

    def _markers(self) -> tuple[str, ...]:
        """The first words of all that may interrupt content."""
        form = self._format
        patterns = [*(each.opener for each in form.calls), *form.separators, *self._endings]
        if form.reasoning and form.reasoning.anywhere:
            patterns += form.reasoning.openings
        return _first_words(tuple(patterns))

    def _part(self, *, in_text: bool) -> Wait[bool]:
        """Reads what is not content, and says whether that came next."""
        form, reader = self._format, self._reader
        reasoning = form.reasoning
        may_think = reasoning and (reasoning.anywhere or not in_text)
        if reasoning and may_think and (yield from self._drop(reasoning.openings)):
            yield from self._drop_space()
            yield from self._reasoning(reasoning)
            return True
        if reasoning and not in_text and (yield from self._drop(reasoning.closings)):
            yield from self._drop_space()  # a model may close reasoning that it never opened
            return True
        start = reader.position
        for syntax in form.calls:
            if syntax.opener or not in_text:
                if (yield from self._calls.read(syntax)):
                    return True
                if reader.position > start:
                    self._log.add_content(reader.release())
                    return False
        if (yield from self._ending()):
            return True
        if (yield from self._drop(form.separators)):
            self._log.separate()
            return True
        return not in_text and (yield from self._drop(form.openings))

    def _reasoning(self, form: ReasoningFormat) -> Wait[None]:
        reader, add = self._reader, self._log.add_reasoning
        while (yield from reader.copy_until(_first_words(form.closings), add, trim=True)):
            if (yield from self._drop(form.closings)):
                break
            yield from reader.take_one()
            add(reader.release())
        if form.answer and (yield from self._drop(form.answer[:1])):
            self._endings = (*self._format.endings, form.answer[1])
        yield from self._drop_space()

    def _ending(self) -> Wait[bool]:
        reader, start = self._reader, self._reader.position
        for pattern in self._endings:
            found = yield from reader.match(pattern, or_cut_off=True)
            if found is not None and not (yield from reader.skip_space()):
                reader.release()
                return True
            reader.rewind(start)
        return False

    def _drop(self, patterns: Iterable[Pattern]) -> Wait[bool]:
        """Passes the longest of the patterns that comes next."""
        for pattern in sorted(patterns, key=len, reverse=True):
            if (yield from self._reader.match(pattern)) is not None:
                yield from self._reader.accept_here(trailing_space(pattern))
                self._reader.release()
                return True
        return False

    def _drop_space(self) -> Wait[None]:
        yield from self._reader.skip_space()
        self._reader.release()


@lru_cache(maxsize=1024)
def _first_words(patterns: tuple[Pattern, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(words(each)[0].text for each in patterns if each))
