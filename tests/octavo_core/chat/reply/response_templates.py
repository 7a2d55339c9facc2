"""A `response_template` for each of several shapes of reply."""

from tests.support.reply_shapes import EOS

NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TAGS = {"content": "xml-inline", "repeats": True, "transform": NAMED}
# How a response template describes the calls of some of the shapes.
FIELDS = {
    "json": {
        "open_pattern": r"\s*<use>",
        "close": "</use>",
        "repeats": True,
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    "json list": {
        "open": "<act>",
        "close": "</act>",
        "content": "json",
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{fn}", "arguments": "{with}"}},
    },
    "sections": {
        "open_pattern": r"(?:<all>)?<one>fn\.(?P<name>[\w.-]+):\d+<sep>",
        "close_pattern": r"</one>(?:</all>)?",
        "repeats": True,
        "content": "json",
        "transform": NAMED,
    },
    "parameters": {
        **TAGS,
        "open_pattern": r"\s*<use>\s*<fn=(?P<name>[^>]+)>",
        "close_pattern": r"</fn>\s*</use>",
        "content_args": {"tag_pattern": r"<p=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</p>"},
    },
    "typed": {
        **TAGS,
        "open_pattern": r'(?:<runs>)?<run fn="(?P<name>[^"]+)">',
        "close_pattern": r"</run>(?:</runs>)?",
        "content_args": {
            "tag_pattern": r'<arg key="(?P<key>\w+)" text="(?P<is>yes|no)">(?P<value>.*?)</arg>',
            "value_parser_by": {
                "group": "is",
                "parsers": {"yes": {"name": "text"}, "no": {"name": "json"}},
            },
        },
    },
    "braces": {
        "open_pattern": r"<use>call:(?P<name>\w+)",
        "close": "</use>",
        "repeats": True,
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [["<q>", "<q>"]]},
        "transform": NAMED,
    },
    "python": {
        "open": "<py>",
        "close": "</py>",
        "content": "python-call-list",
        "transform_each": True,
        "transform": {
            "type": "function",
            "function": {"name": "{name}", "arguments": "{arguments}"},
        },
    },
    "channels": {
        "open_pattern": r" to=functions\.(?P<name>\w+)"
        r"<\|channel\|>commentary(?: json)?<\|message\|>",
        "close": ["<|end|>", EOS],
        "repeats": True,
        "content": "json",
        "transform": NAMED,
    },
}


def response_template(shape):
    thinking, content, anchor = (
        {"open": "<hm>", "close": "</hm>"},
        {"close": EOS},
        "<turn>assistant",
    )
    if shape == "json list":
        content = {"open": "<say>", "close": "</say>"}
    if shape == "channels":
        thinking = {"open": "<|channel|>analysis<|message|>", "close": "<|end|>"}
        content = {"open": "<|channel|>final<|message|>", "close": ["<|end|>", EOS]}
        anchor = "<|start|>assistant"
    fields = {"thinking": thinking, "tool_calls": FIELDS[shape], "content": content}
    return {"start_anchor": anchor, "fields": fields}
