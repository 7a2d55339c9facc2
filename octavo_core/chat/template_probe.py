"""What a model's chat template can do with tools, found by trying it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from octavo_core.api.call import Chat
from octavo_core.chat.tool_formats import HERMES, TOOL_FORMATS, ToolFormat, tool_format_of
from octavo_core.errors import InvalidRequest
from octavo_core.text.template import ChatTemplate


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    format: ToolFormat | None  # None if the template teaches one that we cannot read
    shows_tools: bool  # it writes the tools' descriptions into the prompt
    shows_call: bool  # it writes the call that an earlier turn made
    shows_calls: bool  # even if the turn made several


@lru_cache(maxsize=256)  # by template, so once for each model
def capabilities_of(template: ChatTemplate, tool_call_parser: str) -> TemplateCapabilities:
    shows_tools = "PROBE_TOOL" in _render_calls(template, 0)
    taught = tool_format_of(template.source(with_tools=True) or "")
    return TemplateCapabilities(
        # A model that is told of its tools by us is also told by us how to call them.
        format=TOOL_FORMATS.get(tool_call_parser) or taught or (None if shows_tools else HERMES),
        shows_tools=shows_tools,
        shows_call="PROBE_CALL_0" in _render_calls(template, 1),
        shows_calls="PROBE_CALL_1" in _render_calls(template, 2),
    )


def _render_calls(template: ChatTemplate, count: int) -> str:
    """The prompt after a question that was answered with so many calls, or "" if it is refused."""
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}}
    function = {"name": "probe", "description": "PROBE_TOOL", "parameters": parameters}
    calls = [
        {
            "id": f"probecal{number}",
            "type": "function",
            "function": {"name": "probe", "arguments": {"x": f"PROBE_CALL_{number}"}},
        }
        for number in range(count)
    ]
    messages: list[dict[str, Any]] = [{"role": "user", "content": "?"}]
    if calls:
        messages.append({"role": "assistant", "content": "", "tool_calls": calls})
        messages += [{"role": "tool", "tool_call_id": call["id"], "content": "!"} for call in calls]
    chat = Chat(messages, [{"type": "function", "function": function}])
    try:
        return template.render(chat)
    except InvalidRequest:
        return ""
