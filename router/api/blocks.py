"""The base of the encoders whose reply is a list of blocks: reasoning, text and tool calls.

A stream starts each block, extends it and finishes it before the next. An unstreamed reply is what
the same steps leave behind, so the two cannot differ.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from pydantic_core import to_json

from octavo_core.api.call import Delta, Usage
from octavo_core.api.events import Content, Event, Reasoning, ToolCall
from octavo_core.frontend.input_processor import Prepared
from router.api.usage import reasoning_tokens


@dataclass(slots=True)
class Block:
    index: int  # its place in the reply
    first: Event  # which gives its kind and, for a call, the id and the name
    pieces: list[str] = field(default_factory=list)  # of its text or its arguments
    complete: bool = True  # not cut off

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def continues_with(self, event: Event) -> bool:
        if isinstance(event, ToolCall):
            return isinstance(self.first, ToolCall) and self.first.index == event.index
        return type(event) is type(self.first)


class BlockEncoder(ABC):
    """An `Encoder` for one input with one choice."""

    def __init__(self, *, show_reasoning: bool) -> None:
        self.blocks: list[Block] = []
        self.streaming = True  # if not, the bytes that the steps return are thrown away
        self._show_reasoning = show_reasoning
        self._reasoning: list[str] = []

    @abstractmethod
    def begin(self, prepared: Prepared) -> bytes: ...

    @abstractmethod
    def start_block(self, block: Block) -> bytes: ...

    @abstractmethod
    def extend_block(self, block: Block, piece: str) -> bytes: ...

    @abstractmethod
    def finish_block(self, block: Block) -> bytes: ...

    @abstractmethod
    def end(self, last: Delta, usage: Usage, reasoning_tokens: int) -> bytes: ...

    @abstractmethod
    def reply(self) -> object:
        """The whole reply, once it has ended."""

    def open(self, prepared: Sequence[Prepared]) -> bytes:
        [self._prepared] = prepared
        return self.begin(self._prepared)

    def event(self, number: int, delta: Delta) -> bytes:
        self._last = delta
        events = (Content(delta.text),) if delta.events is None else delta.events
        return b"".join([self._add(each) for each in events])

    def close(self, usage: Usage) -> bytes:
        # Clients read the first block without looking.
        written = b"" if self.blocks else self._start(Content(""))
        block = self.blocks[-1]
        if self._last.finish_reason == "length" and not isinstance(block.first, ToolCall):
            block.complete = False
        reasoned = reasoning_tokens(self._reasoning, self._prepared, usage.completion_tokens)
        return written + self.finish_block(block) + self.end(self._last, usage, reasoned)

    def body(
        self, prepared: Sequence[Prepared], choices: Sequence[tuple[int, Delta]], usage: Usage
    ) -> bytes:
        [choice] = choices
        self.streaming = False
        self.open(prepared)
        self.event(*choice)
        self.close(usage)
        return to_json(self.reply())

    def _add(self, event: Event) -> bytes:
        is_call = isinstance(event, ToolCall)
        piece = event.arguments if isinstance(event, ToolCall) else event.text
        if isinstance(event, Reasoning):
            self._reasoning.append(piece)
            if not self._show_reasoning:
                return b""
        if not (piece or is_call):
            return b""
        continued = self.blocks and self.blocks[-1].continues_with(event)
        written = b"" if continued else self._start(event)
        block = self.blocks[-1]
        if isinstance(event, ToolCall):
            block.complete = event.complete
        if piece:
            block.pieces.append(piece)
            written += self.extend_block(block, piece)
        return written

    def _start(self, event: Event) -> bytes:
        finished = self.finish_block(self.blocks[-1]) if self.blocks else b""
        self.blocks.append(Block(len(self.blocks), event))
        return finished + self.start_block(self.blocks[-1])
