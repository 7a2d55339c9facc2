"""Fake tokenizers for model families that call tools: SmolLM2's, with their markers added.

The templates are written for these tests. Each keeps the habits of its family's real template that
matter to a server: its markers, what it leaves out and what it refuses.
"""

from functools import cache

from tests.support.bundles import edited_bundle
from tests.support.fake_engine import VOCAB_SIZE, smollm_bundle

WIDE_VOCAB_SIZE = VOCAB_SIZE + 8

_TOOLS = "{% if tools %}TOOLS {{ tools | tojson }}\n{% endif %}"
_TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
_END = "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
_HERMES_CALLS = (
    "{% for c in m.tool_calls %}<tool_call>\n{{ c.function | tojson }}\n</tool_call>{% endfor %}"
)
_NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"

# name: (template, special tokens, added tokens that are not special)
FAMILIES = {
    "qwen": (
        _TOOLS + _TURN + _HERMES_CALLS + _END + _NO_THINKING,
        [],
        ["<tool_call>", "</tool_call>", "<think>", "</think>"],
    ),
    "r1": (_TURN + _END + "<think>\n", [], []),
    "llama": (
        "{% if tools %}Environment: ipython\n{% endif %}"
        + _TOOLS
        + _TURN
        + "{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}"
        + "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
        + _END,
        ["<|python_tag|>"],
        [],
    ),
    "mistral": (
        _TOOLS
        + _TURN
        + "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | tojson }}{% endif %}"
        + "{% if m.role == 'tool' %} for {{ m.tool_call_id }}"
        + "{% if m.tool_call_id | length != 9 %}{{ raise_exception('ids have 9') }}{% endif %}"
        + "{% endif %}"
        + _END,
        ["[TOOL_CALLS]"],
        [],
    ),
    "granite": (
        "{% if tools %}Call with <|tool_call|>. {% endif %}" + _TOOLS + _TURN + _END,
        ["<|tool_call|>"],
        [],
    ),
    "xml": (_TOOLS + "Call with <do><function=f>. " + _TURN + _END, [], []),
}
FAMILIES["new-mistral"] = (FAMILIES["mistral"][0], ["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"], [])


@cache
def family_bundle(name):
    """The tokenizer bundle of a family. "smollm" is SmolLM2's own, which ignores tools."""
    if name == "smollm":
        return smollm_bundle()
    template, special, added = FAMILIES[name]
    return edited_bundle(smollm_bundle(), template, added=added, special=special)
