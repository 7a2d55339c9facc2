"""/v1/messages and its count_tokens: their request as the core's `Chat`."""

import json
from collections.abc import Sequence

from pydantic_core import to_json

from octavo_core.api import checks, limits
from octavo_core.api.call import Chat, NamedTool, ToolChoice
from octavo_core.errors import InvalidRequest
from router.anthropic.encoder import MessagesEncoder
from router.anthropic.errors import error_body
from router.anthropic.requests import (
    AnyBlock,
    MessagesRequest,
    PromptParams,
    ResultBlock,
    ToolChoiceParam,
    ToolParam,
)
from router.anthropic.schemas import MessageError, MessageReply, TokenCount
from router.api.endpoint import Caller, Endpoint, Job
from router.api.generation import input_of, request_id_of, sampling_of
from router.api.schema import JsonObject
from router.api.token_query import TokenQuery
from router.api.turns import Image, Turns, function_tool
from router.dispatch import ResolvedModel

_ALIASES = {
    "prompt": "messages",
    "stop": "stop_sequences",
    "json_schema": "output_config.format.schema",
    "template_kwargs": "chat_template_kwargs",
}
_SPEAKERS = {"tool_result": "user"} | dict.fromkeys(("thinking", "tool_use"), "assistant")


def messages_job(request: MessagesRequest, caller: Caller) -> Job:
    chat, aliases = _chat_of(request)
    wanted = request.output_config.format or request.output_format
    params = sampling_of(
        request,
        stop=request.stop_sequences or request.stop,
        json_schema=wanted.json_schema if wanted else None,
    )
    request_id = request_id_of("msg_", request, caller)
    # Clients must send a `max_tokens`, so they send one that suits the largest of models.
    options = {"clamp_max_tokens": True, "strict_schema": False}
    return Job(
        request_id=request_id,
        inputs=[input_of(chat, params, request, request_id, **options)],
        stream=request.stream,
        encoder=MessagesEncoder(request, request_id),
        aliases=aliases,
    )


def count_tokens(request: PromptParams, _: ResolvedModel) -> TokenQuery[bytes]:
    chat, aliases = _chat_of(request)
    return TokenQuery(chat, lambda ids: to_json(TokenCount(input_tokens=len(ids))), aliases=aliases)


def _chat_of(request: PromptParams) -> tuple[Chat, dict[str, str]]:
    """The chat, and the aliases of its fields."""
    turns = _turns(request)
    messages = turns.messages()
    last = messages[-1] if messages else {}
    # The model goes on with a last message of its own. An empty one asks for nothing.
    prefill = last.get("role") == "assistant" and not last["tool_calls"]
    if prefill and not (last["content"] or last["reasoning"]):
        messages, prefill = messages[:-1], False
    chat = Chat(
        messages=messages,
        tools=_tools(request.tools),
        template_kwargs=request.chat_template_kwargs,
        add_generation_prompt=not prefill,
        continue_final_message=prefill,
        tool_choice=_tool_choice(request.tool_choice),
        parallel_tool_calls=not request.tool_choice.disable_parallel_tool_use,
        reasoning_effort=_effort(request),
    )
    aliases = _ALIASES | turns.aliases
    aliases["reasoning_effort"] = "thinking" if request.thinking else "output_config.effort"
    for index in range(len(request.tools)):
        aliases[f"tools[{index}].parameters"] = f"tools[{index}].input_schema"
    return chat, aliases


def _turns(request: PromptParams) -> Turns:
    turns = Turns()
    if request.system:
        turns.add_content("system", "system", _content("system", request.system))
    for index, message in enumerate(request.messages):
        field = f"messages[{index}]"
        content = message.content or ""  # a message of no blocks still takes its turn
        if isinstance(content, str):
            turns.add_content(field, message.role, [content])
            continue
        for place, block in enumerate(content):
            if (speaker := _SPEAKERS.get(block.type, message.role)) != message.role:
                reason = f"a {block.type} block belongs in a message of the {speaker}"
                raise InvalidRequest(f"{field}.content[{place}]", reason)
            _add_block(turns, field, message.role, f"{field}.content[{place}]", block)
    return turns


def _add_block(turns: Turns, field: str, role: str, path: str, block: AnyBlock) -> None:
    """`field` names the message, and `path` the block."""
    if block.type == "text" or block.type == "image":
        turns.add_content(field, role, [_part(path, block)])
    elif block.type == "thinking":
        turns.add_reasoning(field, [block.thinking])
    elif block.type == "tool_use":
        turns.add_call(field, block.id, block.name, block.input)
    elif block.type == "tool_result":
        parts = _content(f"{path}.content", block.content)  # no template reads `is_error`
        turns.add_result(field, block.tool_use_id, ["Error:", *parts] if block.is_error else parts)


def _content(field: str, content: str | Sequence[ResultBlock]) -> list[str | Image]:
    if isinstance(content, str):
        return [content]
    return [_part(f"{field}[{place}]", block) for place, block in enumerate(content)]


def _part(field: str, block: ResultBlock) -> str | Image:
    if block.type == "image":
        return Image(field, block.source.url)
    return block.text if block.type == "text" else block.tool_name


def _tools(tools: list[ToolParam]) -> list[JsonObject]:
    """Examples are measured first, since writing one holds the GIL."""
    copier = checks.JsonCopier(limits.MAX_PROMPT_CHARS)
    for index, tool in enumerate(tools):
        copier.copy(f"tools[{index}].input_examples", tool.input_examples)
    return list(map(_tool, tools))


def _tool(tool: ToolParam) -> JsonObject:
    examples = (json.dumps(each, ensure_ascii=False) for each in tool.input_examples)
    lines = [tool.description, *(f"Example input: {each}" for each in examples)]
    description = "\n".join(filter(None, lines)) or None
    return function_tool(tool.name, description, tool.input_schema, strict=tool.strict)


def _tool_choice(choice: ToolChoiceParam) -> ToolChoice:
    if choice.type != "tool":
        return "required" if choice.type == "any" else choice.type
    if choice.name is None:
        raise InvalidRequest("tool_choice.name", "is required")
    return NamedTool(choice.name)


def _effort(request: PromptParams) -> str | None:
    if request.thinking is None:
        return request.output_config.effort
    if request.thinking.type == "disabled":
        return "none"
    return request.output_config.effort or "medium"


ENDPOINT = Endpoint(
    name="create_message",
    path="/v1/messages",
    schema=MessagesRequest,
    example={"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16},
    response_schema=MessageReply,
    error_schema=MessageError,
    translate=messages_job,
    error_body=error_body,
)
