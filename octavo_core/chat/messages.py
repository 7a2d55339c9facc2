"""A conversation that has passed validation. These types belong to no API."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from octavo_core.api.call import ToolChoice


@dataclass(frozen=True, slots=True)
class TextPart:
    text: str


@dataclass(frozen=True, slots=True)
class ImagePart:
    """Only the place of an image: its file never enters a conversation."""

    field: str  # as errors name it: "messages[2].content[1]"


Part = TextPart | ImagePart


@dataclass(frozen=True, slots=True)
class FunctionCall:
    """A call that an earlier turn made."""

    id: str
    name: str
    arguments: Any  # parsed, or a template would quote it again; text only if it is not JSON
    # Keys that only some templates read: of the call, and of its "function".
    extra: Mapping[str, Any]
    function_extra: Mapping[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    field: str  # as errors name it: "messages[2]"
    role: str
    parts: tuple[Part, ...]
    name: str = ""
    reasoning: str = ""
    tool_calls: tuple[FunctionCall, ...] = ()
    tool_call_id: str | None = None
    # Keys that only some templates read.
    extra: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def text(self) -> str:
        return "\n".join([part.text for part in self.parts if isinstance(part, TextPart)])

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Tool:
    name: str
    parameters: Mapping[str, Any]  # a JSON schema; empty if the tool takes no arguments
    strict: bool
    definition: Mapping[str, Any]  # what the template is given
    field: str = "tools"  # as errors name it: "tools[2]"

    @property
    def function(self) -> Mapping[str, Any]:
        """The part of the definition that has the name and the description."""
        nested = self.definition.get("function")
        return nested if isinstance(nested, dict) else self.definition

    def with_function(self, function: Mapping[str, Any]) -> "Tool":
        is_nested = self.function is not self.definition
        definition = {**self.definition, "function": function} if is_nested else function
        return dataclasses.replace(self, definition=definition)


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    """A `Chat`, which explains the fields."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...]  # none under the `tool_choice` "none"
    tool_choice: ToolChoice
    parallel_tool_calls: bool
    documents: tuple[Mapping[str, Any], ...]
    reasoning_effort: str | None
    template_kwargs: Mapping[str, Any]
    add_generation_prompt: bool
    continue_final_message: bool

    @property
    def images(self) -> list[ImagePart]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, ImagePart)]
