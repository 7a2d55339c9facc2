"""OpenAI's custom tools, which take free text. To a model each is a function of one string."""

import json
from typing import Any

from pydantic_core import from_json

from router.api.schema import JsonObject
from router.api.turns import function_tool


def custom_function(name: str, description: str | None, grammar: str | None) -> JsonObject:
    """The model is shown the tool's grammar, but nothing holds it to that."""
    about = "The tool's whole input, as plain text."
    if grammar:
        about += f" It must match this grammar:\n{grammar}"
    parameters = {
        "type": "object",
        "properties": {"input": {"type": "string", "description": about}},
        "required": ["input"],
        "additionalProperties": False,
    }
    return function_tool(name, description, parameters)


def custom_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def custom_input(arguments: str) -> str:
    """The text in a call's arguments, as far as it got. Any other arguments are the text."""
    try:
        parsed: Any = from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = parsed.get("input") if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else arguments
