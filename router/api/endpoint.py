"""What an HTTP API supplies to generate text: a schema, a translation and an encoder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar
from urllib.parse import quote

from pydantic_core import to_json

from octavo_core.api.call import Delta, GenerateInput, Usage
from octavo_core.api.limits import MAX_LABEL_CHARS
from octavo_core.frontend.input_processor import Prepared
from router.api.schema import Fields

F = TypeVar("F", bound=Fields)

REQUEST_ID_HEADERS = ("x-request-id", "request-id")  # OpenAI's name, and Anthropic's


class Encoder(Protocol):
    """Writes the body of one response. `number` is an input's place in `Job.inputs`.

    A stream is `open`, an `event` for each delta, and then `close` or `error`. Any of them may
    give no bytes. An unstreamed response is one call of `body`.
    """

    def open(self, prepared: Sequence[Prepared]) -> bytes:
        """Every input has its first token, so its prompt and its model can no longer change."""

    def event(self, number: int, delta: Delta) -> bytes: ...

    def close(self, usage: Usage) -> bytes:
        """`usage` is that of all inputs, with each prompt counted once."""

    def error(self, error: Exception) -> bytes:
        """Ends a stream that has failed after its status was sent."""

    def body(
        self, prepared: Sequence[Prepared], choices: Sequence[tuple[int, Delta]], usage: Usage
    ) -> bytes:
        """Each choice comes in order, as its input's number and all its deltas joined."""


@dataclass(frozen=True, slots=True)
class Caller:
    """What is known of a request besides its body."""

    request_id: str = ""  # from the X-Request-Id header


@dataclass(frozen=True, slots=True, kw_only=True)
class Job:
    """One HTTP request in the core's terms."""

    request_id: str
    inputs: Sequence[GenerateInput]  # one for each prompt
    stream: bool
    encoder: Encoder
    # From the name of a field in an error to the name under which the client sent it.
    aliases: Mapping[str, str] = field(default_factory=dict)
    # Fields that the schema declares but that have no effect in this request, as they were sent.
    ignored: Sequence[str] = ()
    repeats_prompt: bool = False  # each choice of the reply may hold its prompt again
    # A limit on all the inputs together. With one, none runs until all are prepared and pass it.
    check: Callable[[Sequence[Prepared]], None] | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Endpoint(Generic[F]):
    """A POST route that generates. `router.http.endpoints` lists them."""

    name: str  # of the operation in the OpenAPI document
    path: str
    schema: type[F]
    example: dict[str, Any]
    response_schema: type
    error_schema: type
    translate: Callable[[F, Caller], Job]  # runs in a thread
    error_body: Callable[[Exception], object]  # for a request that fails before its status is sent


def request_id_headers(request_id: str) -> dict[str, str]:
    return dict.fromkeys(REQUEST_ID_HEADERS, quote(request_id)[:MAX_LABEL_CHARS])


def sse_event(data: object, name: bytes = b"") -> bytes:
    # Some clients split lines as Python does, which is also at U+2028 and U+0085.
    event = b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"
    return b"event: " + name + b"\n" + event if name else event
