"""What the benchmark needs of a server, and what it keeps of each request."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Protocol

from octavo_core.api.call import GenerateInput, Usage


@dataclass(frozen=True, slots=True)
class Piece:
    """One message of a stream. The last carries the usage."""

    has_tokens: bool
    text: str = ""
    usage: Usage | None = None
    generated: int | None = None  # tokens in this message and all before it, if the server tells


class Target(Protocol):
    """A server. Its methods raise OctavoError, whose message then names the failure."""

    address: str
    model: str
    vocab_size: int | None  # if the server tells

    async def open(self) -> None:
        """Check that it answers, and learn the model."""

    def stream(self, call: GenerateInput) -> AsyncGenerator[Piece, None]: ...

    async def close(self) -> None: ...


@dataclass(slots=True, kw_only=True)
class Sample:
    """One request, in seconds on one clock. Its latencies count from `due`, not from `sent`."""

    max_tokens: int
    due: float
    sent: float
    first: float | None = None  # when its first token came
    first_tokens: int = 1  # how many had come by then
    ended: float
    gaps: list[float] = field(default_factory=list)  # between messages that held tokens
    usage: Usage | None = None
    error: str | None = None
