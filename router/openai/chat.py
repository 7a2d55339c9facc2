"""/v1/chat/completions: its request as the core's `Chat`."""

from functools import partial

from octavo_core.api.call import Chat, Delta, NamedTool, ToolChoice
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.input_processor import Prepared
from router.api.endpoint import Caller, Endpoint, Job
from router.api.generation import input_of, request_id_of
from router.api.schema import JsonObject
from router.openai import messages
from router.openai.chat_writer import ChatWriter
from router.openai.constraints import constraint_of
from router.openai.custom_tools import custom_arguments, custom_function
from router.openai.encoder import ChoicesEncoder
from router.openai.errors import error_body
from router.openai.logprobs import ranked_logprobs
from router.openai.requests import ChatFields, ChatRequest
from router.openai.sampling import aliases_of, is_strict, params_of
from router.openai.schemas import ChatCompletion, ChatPromptFields, ErrorResponse

_ALIASES = {
    "prompt": "messages",
    "logprobs": "top_logprobs",
    "template_kwargs": "chat_template_kwargs",
}


def chat_job(request: ChatRequest, caller: Caller) -> Job:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    if request.logprob_token_ids and not request.logprobs:
        raise InvalidRequest("logprob_token_ids", "needs logprobs to be true")
    constraint = constraint_of(request)
    logprobs = request.top_logprobs if request.logprobs else None
    params = params_of(request, constraint, logprobs=logprobs)
    chat = chat_of(request, parallel_tool_calls=request.parallel_tool_calls)
    request_id = request_id_of("chatcmpl-", request, caller)
    encoder = ChoicesEncoder(
        request,
        request_id,
        "chat.completion.chunk" if request.stream else "chat.completion",
        lambda _number, index, prepared: ChatWriter(index, request, prepared),
        partial(_about_prompt, request),
    )
    given = input_of(chat, params, request, request_id, strict_schema=is_strict(request))
    return Job(
        request_id=request_id,
        inputs=[given],
        stream=request.stream,
        encoder=encoder,
        repeats_prompt=request.echo,
        aliases=_ALIASES | aliases_of(request, constraint) | _tool_aliases(request),
        ignored=[
            f"tools[{index}].custom.format"
            for index, tool in enumerate(request.tools)
            if tool.type == "custom" and tool.custom.format.grammar
        ],
    )


def chat_of(request: ChatFields, *, parallel_tool_calls: bool = True) -> Chat:
    tools, tool_choice = _offered_tools(request)
    return Chat(
        messages=list(map(_message, request.messages)),
        tools=list(map(_tool, tools.values())),
        template_kwargs=request.chat_template_kwargs,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tool_choice=tool_choice,
        parallel_tool_calls=parallel_tool_calls,
        documents=request.documents,
        reasoning_effort=request.reasoning_effort,
        add_special_tokens=request.add_special_tokens,
    )


def _offered_tools(request: ChatFields) -> tuple[dict[int, messages.AnyTool], ToolChoice]:
    """The tools that the model is shown, each under its place in the request."""
    tools, choice = dict(enumerate(request.tools)), request.tool_choice
    if isinstance(choice, str):
        return tools, choice
    if choice.type != "allowed_tools":
        return tools, NamedTool(_name(choice))
    allowed = set(map(_name, choice.allowed_tools.tools))
    if not allowed.issubset(map(_name, request.tools)):
        raise InvalidRequest("tool_choice", "allows a tool that is not among the tools")
    return {
        i: tool for i, tool in tools.items() if _name(tool) in allowed
    }, choice.allowed_tools.mode


def _tool_aliases(request: ChatFields) -> dict[str, str]:
    tools, _ = _offered_tools(request)
    return {f"tools[{shown}]": f"tools[{sent}]" for shown, sent in enumerate(tools)}


def _name(tool: messages.AnyTool | messages.NamedTool) -> str:
    return tool.custom.name if tool.type == "custom" else tool.function.name


def _tool(tool: messages.AnyTool) -> JsonObject:
    if tool.type == "function":
        return tool.model_dump(exclude_defaults=True)
    custom, grammar = tool.custom, tool.custom.format.grammar
    return custom_function(custom.name, custom.description, grammar.definition if grammar else None)


def _message(message: messages.Message) -> JsonObject:
    plain = message.model_dump(exclude_defaults=True)
    for call in plain.get("tool_calls", ()):
        if custom := call.pop("custom", None):
            arguments = custom_arguments(custom.get("input", ""))
            call.update(type="function", function={"name": custom["name"], "arguments": arguments})
    return plain


def _about_prompt(request: ChatRequest, prepared: Prepared, first: Delta) -> ChatPromptFields:
    fields: ChatPromptFields = {}
    if not request.stream:
        fields = {"prompt_token_ids": None, "prompt_logprobs": None, "prompt_text": None}
    if request.return_token_ids:
        fields["prompt_token_ids"] = prepared.prompt.tolist()
    if request.prompt_logprobs is not None:
        fields["prompt_logprobs"] = ranked_logprobs(first.prompt_logprobs, request.prompt_logprobs)
    if request.return_prompt_text:
        fields["prompt_text"] = prepared.prompt_text
    return fields


ENDPOINT = Endpoint(
    name="create_chat_completion",
    path="/v1/chat/completions",
    schema=ChatRequest,
    example={"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16},
    response_schema=ChatCompletion,
    error_schema=ErrorResponse,
    translate=chat_job,
    error_body=error_body,
)
