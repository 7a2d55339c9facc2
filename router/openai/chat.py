"""/v1/chat/completions: its request as the core's `Chat`."""

from functools import partial

from octavo_core.api.call import Chat, Delta, NamedTool, ToolChoice
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.input_processor import Prepared
from router.api.endpoint import Caller, Endpoint, Job
from router.openai import inputs
from router.openai.chat_writer import ChatWriter
from router.openai.constraints import constraint_of
from router.openai.encoder import ChoicesEncoder
from router.openai.errors import error_body
from router.openai.logprobs import ranked_logprobs
from router.openai.requests import ChatFields, ChatRequest
from router.openai.schemas import ChatCompletion, PromptFields

_ALIASES = {
    "prompt": "messages",
    "logprobs": "top_logprobs",
    "template_kwargs": "chat_template_kwargs",
}


def chat_job(request: ChatRequest, caller: Caller) -> Job:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    constraint = constraint_of(request)
    logprobs = request.top_logprobs if request.logprobs else None
    params = inputs.sampling_of(request, constraint, logprobs=logprobs)
    chat = chat_of(request, parallel_tool_calls=request.parallel_tool_calls)
    request_id = inputs.request_id_of("chatcmpl-", request, caller)
    encoder = ChoicesEncoder(
        request,
        request_id,
        "chat.completion.chunk" if request.stream else "chat.completion",
        lambda _number, index, prepared: ChatWriter(index, request, prepared),
        partial(_about_prompt, request),
    )
    return Job(
        request_id=request_id,
        inputs=[inputs.input_of(chat, params, request, caller, request_id)],
        stream=request.stream,
        encoder=encoder,
        aliases=_ALIASES | inputs.aliases_of(request, constraint),
    )


def chat_of(request: ChatFields, *, parallel_tool_calls: bool = True) -> Chat:
    given = request.tool_choice
    tool_choice: ToolChoice = given if isinstance(given, str) else NamedTool(given.function.name)
    return Chat(
        messages=[each.model_dump(exclude_defaults=True) for each in request.messages],
        tools=[each.model_dump(exclude_defaults=True) for each in request.tools],
        template_kwargs=request.chat_template_kwargs,
        add_generation_prompt=request.add_generation_prompt,
        continue_final_message=request.continue_final_message,
        tool_choice=tool_choice,
        parallel_tool_calls=parallel_tool_calls,
        documents=request.documents,
        reasoning_effort=request.reasoning_effort,
    )


def _about_prompt(request: ChatRequest, prepared: Prepared, first: Delta) -> PromptFields:
    fields: PromptFields = {}
    if request.return_token_ids:
        fields["prompt_token_ids"] = prepared.prompt.tolist()
    if request.prompt_logprobs is not None:
        fields["prompt_logprobs"] = ranked_logprobs(first.prompt_logprobs, request.prompt_logprobs)
    return fields


ENDPOINT = Endpoint(
    name="create_chat_completion",
    path="/v1/chat/completions",
    schema=ChatRequest,
    example={"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 16},
    response_schema=ChatCompletion,
    translate=chat_job,
    error_body=error_body,
)
