"""How model families mark their reasoning and their tool calls.

A format is a description. One parser reads them all, because they differ only in what surrounds
the same JSON object: {"name": ..., "arguments": {...}}.
"""

from dataclasses import dataclass
from typing import NamedTuple

SHORT_ID_CHARS = 9


class ThinkTags(NamedTuple):
    opening: str  # empty when the prompt has already opened the reasoning
    closing: str


@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFormat:
    openers: tuple[str, ...] = ()  # the first is the one the model was trained to write
    closer: str = ""
    listed: bool = False  # calls come as one JSON list, not one by one
    unmarked: bool = False  # a reply that begins with a call needs no opener
    arguments_key: str = "arguments"
    # Between a bare name and its arguments, where a call may be written `name[ARGS]{...}`.
    infixes: tuple[str, ...] = ()
    short_ids: bool = False  # the template insists on call ids of nine letters and digits

    @property
    def markers(self) -> frozenset[str]:
        """These are often special tokens, which the detokeniser would otherwise skip."""
        return frozenset({*self.openers, self.closer, *self.infixes} - {""})


HERMES = ToolFormat(openers=("<tool_call>",), closer="</tool_call>")
LLAMA3_JSON = ToolFormat(openers=("<|python_tag|>",), unmarked=True, arguments_key="parameters")
MISTRAL = ToolFormat(
    openers=("[TOOL_CALLS]",), listed=True, infixes=("[CALL_ID]", "[ARGS]"), short_ids=True
)
GRANITE = ToolFormat(openers=("<|tool_call|>", "<tool_call>"), listed=True, unmarked=True)
# What a grammar makes a model write when its own format is none of these.
PLAIN_JSON = ToolFormat(listed=True, unmarked=True)

TOOL_FORMATS = {
    "hermes": HERMES,
    "llama3_json": LLAMA3_JSON,
    "mistral": MISTRAL,
    "granite": GRANITE,
}


def tool_format_of(template: str) -> ToolFormat | None:
    """The format that a chat template teaches, going by the markers in its source."""
    if "[TOOL_CALLS]" in template:
        return MISTRAL
    if "<|tool_call|>" in template:
        return GRANITE
    # Qwen3-Coder and GLM put XML, not JSON, between Hermes's tags.
    if "<function=" in template or "<arg_key>" in template:
        return None
    if "<tool_call>" in template:
        return HERMES
    if "ipython" in template:
        return LLAMA3_JSON
    return None
