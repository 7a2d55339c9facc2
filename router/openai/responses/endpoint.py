"""/v1/responses: its request as the core's `Chat`."""

from dataclasses import replace

from octavo_core.api.call import Chat
from octavo_core.errors import InvalidRequest
from octavo_core.structured.json_schema import ANY_OBJECT
from router.api.endpoint import Caller, Endpoint, Job
from router.api.generation import input_of, request_id_of, sampling_of
from router.api.schema import JsonObject
from router.api.turns import Image, Turns
from router.openai.custom_tools import custom_arguments
from router.openai.errors import error_body
from router.openai.messages import ImagePart, RefusalPart
from router.openai.responses.encoder import ResponsesEncoder
from router.openai.responses.requests import AnyItem, ItemParts, ItemText, ResponsesRequest
from router.openai.responses.schemas import Response
from router.openai.responses.tools import definitions, flat_name, offered_tools
from router.openai.schemas import ErrorResponse

_ALIASES = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "json_schema": "text.format.schema",
    "reasoning_effort": "reasoning.effort",
    "template_kwargs": "chat_template_kwargs",
}


def responses_job(request: ResponsesRequest, caller: Caller) -> Job:
    if "message.output_text.logprobs" in request.include:
        raise InvalidRequest("include", "logprobs are served only by /v1/chat/completions")
    turns = _turns(request)
    tools, tool_choice = offered_tools(request)
    chat = Chat(
        messages=turns.messages(),
        tools=definitions(tools),
        template_kwargs=request.chat_template_kwargs,
        tool_choice=tool_choice,
        parallel_tool_calls=request.parallel_tool_calls,
        reasoning_effort=request.reasoning.effort,
    )
    schema, strict = _reply_schema(request)
    limit = request.max_tokens if request.max_output_tokens is None else request.max_output_tokens
    params = sampling_of(request, max_tokens=limit, json_schema=schema)
    request_id = request_id_of("resp_", request, caller)
    given = input_of(chat, params, request, request_id, strict_schema=strict)
    if request.truncation == "auto" and request.truncate_prompt_tokens is None:
        given = replace(given, truncate_prompt_tokens=-1)
    return Job(
        request_id=request_id,
        inputs=[given],
        stream=request.stream,
        encoder=ResponsesEncoder(request, request_id, tools),
        aliases=_ALIASES | turns.aliases | {f"tools[{i}]": t.field for i, t in enumerate(tools)},
        ignored=[
            f"{tool.field}.format"
            for tool in tools
            if tool.spec.type == "custom" and tool.spec.format.definition
        ],
    )


def _turns(request: ResponsesRequest) -> Turns:
    turns = Turns()
    if request.instructions:
        turns.add_content("instructions", "system", [request.instructions])
    if isinstance(request.input, str):
        turns.add_content("input", "user", [request.input])
    else:
        for index, item in enumerate(request.input):
            _add_item(turns, f"input[{index}]", item)
    return turns


def _add_item(turns: Turns, field: str, item: AnyItem) -> None:
    if item.type == "message":
        turns.add_content(field, item.role, _content(f"{field}.content", item.content))
    elif item.type == "reasoning":
        turns.add_reasoning(field, map(_text, item.content or item.summary))
    elif item.type == "function_call":
        turns.add_call(field, item.call_id, flat_name(item.namespace, item.name), item.arguments)
    elif item.type == "custom_tool_call":
        arguments = custom_arguments(item.input)
        turns.add_call(field, item.call_id, flat_name(item.namespace, item.name), arguments)
    else:
        turns.add_result(field, item.call_id, _content(f"{field}.output", item.output))


def _content(field: str, content: str | ItemParts) -> list[str | Image]:
    if isinstance(content, str):
        return [content]
    return [
        Image(f"{field}[{place}]", part.url) if isinstance(part, ImagePart) else _text(part)
        for place, part in enumerate(content)
    ]


def _text(part: ItemText | RefusalPart) -> str:
    return part.refusal if part.type == "refusal" else part.text


def _reply_schema(request: ResponsesRequest) -> tuple[JsonObject | None, bool]:
    """The schema, and whether it is strict."""
    wanted = request.text.format
    if wanted.type == "json_schema":
        return wanted.json_schema, wanted.strict
    return ANY_OBJECT if wanted.type == "json_object" else None, False


ENDPOINT = Endpoint(
    name="create_response",
    path="/v1/responses",
    schema=ResponsesRequest,
    example={"input": "Hello!", "max_output_tokens": 16},
    response_schema=Response,
    error_schema=ErrorResponse,
    translate=responses_job,
    error_body=error_body,
)
