"""Gathers the items or blocks of an API's conversation into the messages of a `Chat`."""

from collections.abc import Iterable
from typing import NamedTuple

from router.api.schema import JsonObject


class Image(NamedTuple):
    field: str
    url: str


class Turns:
    """Neighbours from one role share a message, as an assistant's reasoning, text and calls must.

    `field` is where in the request each thing stands, for errors to name.
    """

    def __init__(self) -> None:
        self._messages: list[JsonObject] = []
        self.aliases: dict[str, str] = {}

    def add_content(self, field: str, role: str, content: Iterable[str | Image]) -> None:
        self._message(field, role)
        self._extend_last(content)

    def add_reasoning(self, field: str, texts: Iterable[str]) -> None:
        self._message(field, "assistant")["reasoning"] += filter(None, texts)

    def add_call(self, field: str, call_id: str, name: str, arguments: str | JsonObject) -> None:
        function = {"name": name, "arguments": arguments}
        call = {"id": call_id, "type": "function", "function": function}
        self._message(field, "assistant")["tool_calls"].append(call)

    def add_result(self, field: str, call_id: str, content: Iterable[str | Image]) -> None:
        self._open(field, "tool").update(tool_call_id=call_id)
        self._extend_last(content)

    def messages(self) -> list[JsonObject]:
        return [each | {"reasoning": "\n".join(each["reasoning"])} for each in self._messages]

    def _message(self, field: str, role: str) -> JsonObject:
        if self._messages and self._messages[-1]["role"] == role:
            return self._messages[-1]
        return self._open(field, role)

    def _open(self, field: str, role: str) -> JsonObject:
        self.aliases[f"messages[{len(self._messages)}]"] = field
        self._messages.append({"role": role, "content": [], "reasoning": [], "tool_calls": []})
        return self._messages[-1]

    def _extend_last(self, content: Iterable[str | Image]) -> None:
        index, parts = len(self._messages) - 1, self._messages[-1]["content"]
        for each in filter(None, content):
            if isinstance(each, Image):
                self.aliases[f"messages[{index}].content[{len(parts)}]"] = each.field
                parts.append({"type": "image_url", "image_url": each.url})
            else:
                parts.append({"type": "text", "text": each})


def function_tool(
    name: str, description: str | None, parameters: JsonObject | None, *, strict: bool = False
) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function | {"strict": strict}}
