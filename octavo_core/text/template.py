"""Chat templates, rendered as transformers renders them.

A template is code from the model's author, so it runs in Jinja's sandbox and sees only plain data.
"""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from octavo_core.api.call import Chat
from octavo_core.api.limits import MAX_PROMPT_CHARS
from octavo_core.errors import InvalidRequest, StartupError

# Marks the end of a message that the model is to continue. It ends in a space, which shows
# whether the template trims messages.
_CUT = "OCTAVO_CONTINUES_HERE "
# A loop that appends to the list it walks would never end. The sandbox allows a range as many.
MAX_OWN_LIST = 100_000


class ChatTemplate:
    """A model's templates by name: "default", and perhaps "tool_use" and "processor"."""

    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str]) -> None:
        self._sources = sources
        self._special_tokens = special_tokens
        self.for_images = self  # the tokenizer's own may know only text
        if "processor" in sources:
            self.for_images = ChatTemplate({"default": sources["processor"]}, special_tokens)

    def source(self, with_tools: bool = False) -> str | None:
        if with_tools and "tool_use" in self._sources:
            return self._sources["tool_use"]
        return self._sources.get("default")

    def render(self, chat: Chat) -> str:
        """The prompt for a chat that is in the template's own terms; see `chat.conversation`."""
        source = self.source(with_tools=bool(chat.tools))
        if source is None:
            reason = "this model has no chat template; send a prompt, or set --chat-template"
            raise InvalidRequest("messages", reason)
        *earlier, last = chat.messages
        if chat.continue_final_message:
            last = {**last, "content": _with_cut(last["content"])}
        variables = {
            "documents": None,
            "tools": list(chat.tools) or None,
            **self._special_tokens,
            **chat.template_kwargs,
            "messages": [*earlier, last],
            "add_generation_prompt": chat.add_generation_prompt and not chat.continue_final_message,
        }
        text = _run(source, variables)
        return _cut_open(text) if chat.continue_final_message else text


def read_override(template_or_file: str) -> str:
    """The source that `--chat-template` stands for, once it is known to compile."""
    source = template_or_file if _has_jinja(template_or_file) else _read_file(template_or_file)
    try:
        _compile(source)
    except jinja2.TemplateSyntaxError as error:
        message = f"--chat-template has an error on line {error.lineno}: {error.message}"
        raise StartupError(message) from error
    return source


def _has_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_file(name: str) -> str:
    try:
        source = Path(name).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        message = f"--chat-template is neither a Jinja template nor a readable file: {error}."
        raise StartupError(message) from error
    except UnicodeError:
        source = "\0"
    if "\0" in source:  # which UTF-16 has even without its byte order mark
        raise StartupError(f"--chat-template {name} is not UTF-8 text; save it as UTF-8.")
    if not _has_jinja(source):
        fault = "holds no Jinja, so every chat would get the same prompt" if source else "is empty"
        raise StartupError(f"--chat-template {name} {fault}.")
    return source


def _run(source: str, variables: Mapping[str, Any]) -> str:
    pieces, size = [], 0
    try:
        for piece in _compile(source).generate(variables):
            pieces.append(piece)
            if (size := size + len(piece)) > MAX_PROMPT_CHARS:
                break
    except _Refusal as refusal:
        reason = f"the chat template refused them: {str(refusal)[:300]}"
        raise InvalidRequest("messages", reason) from None
    except Exception as error:  # its message could quote the prompt, so only its kind is told
        reason = f"the chat template failed on them ({type(error).__name__})"
        raise InvalidRequest("messages", reason) from None
    if size > MAX_PROMPT_CHARS:
        reason = f"the chat template makes more than {MAX_PROMPT_CHARS} characters of them"
        raise InvalidRequest("messages", reason)
    return "".join(pieces)


def _with_cut(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    if isinstance(content, str):
        return content + _CUT
    *earlier, last = content
    if "text" not in last:
        return [*content, {"type": "text", "text": _CUT}]
    return [*earlier, last | {"text": last["text"] + _CUT}]


def _cut_open(text: str) -> str:
    before, found, after = text.rpartition(_CUT.rstrip())
    if not found:
        raise InvalidRequest("continue_final_message", "the chat template drops the last message")
    return before if after.startswith(" ") else before.rstrip()


class _Refusal(Exception):
    """What a template raises on purpose, as when roles do not alternate."""


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _OwnList(list[object]):
    """A list that a template began as `[]`, so that changing it changes nobody else's data."""

    def append(self, item: object) -> None:
        if len(self) >= MAX_OWN_LIST:
            raise OverflowError
        super().append(item)


class _Sandbox(ImmutableSandboxedEnvironment):
    """It allows one thing that transformers' does not: a queue in a list of the template's own.

    Kimi K2's templates, as edited for llama.cpp, keep the ids of calls in one.
    """

    new_list = _OwnList

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_queue = type(obj) is _OwnList and attr in ("append", "pop")
        return is_queue or super().is_safe_attribute(obj, attr, value)

    def handle_exception(self, source: str | None = None) -> NoReturn:
        """Jinja would rewrite the traceback, into a cycle that keeps the whole request."""
        raise


class _EmptyLists(NodeTransformer):
    def visit_List(self, node: nodes.List) -> Node:
        if node.items:
            return self.generic_visit(node)
        maker = nodes.EnvironmentAttribute("new_list")
        return nodes.Call(maker, [], [], None, None).set_lineno(node.lineno)


def _refuse(message: object) -> NoReturn:
    raise _Refusal(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    # Jinja's own filter sorts keys and escapes HTML, which no model was trained on.
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@lru_cache(maxsize=32)
def _compile(source: str) -> jinja2.Template:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    tree = _EmptyLists().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))
