"""/v1/chat/completions: decides the prompt, the grammar and the parser for one conversation."""

from functools import partial

from octavo_core.api.call import Chat, Delta
from octavo_core.chat.conversation import chat_of, offered_tools
from octavo_core.chat.messages import clean_chat
from octavo_core.chat.parser import MessageParser
from octavo_core.chat.template_probe import TemplateCapabilities, TemplateProbe
from octavo_core.chat.tool_formats import PLAIN_JSON, ThinkTags, ToolFormat
from octavo_core.chat.tool_grammar import tool_constraint
from octavo_core.errors import InvalidRequest
from octavo_core.text.thinking import THINK_CLOSE, THINK_OPEN, reasoning_mode_after
from octavo_core.text.tokenizer import Tokenizer
from router.openai import job
from router.openai.chat_writer import ChatWriter
from router.openai.constraints import constraint_of
from router.openai.errors import aliased
from router.openai.job import Context, Job
from router.openai.logprobs import TokenFormatter, ranked_logprobs
from router.openai.requests import ChatRequest
from router.openai.schemas import PromptFields

_ALIASES = {
    "prompt": "messages",
    "logprobs": "top_logprobs",
    "template_kwargs": "chat_template_kwargs",
}
_TAIL_CHARS = 256  # of the prompt: more than a think tag and the blank lines after it


@aliased(_ALIASES)
def chat_job(request: ChatRequest, context: Context, dialects: TemplateProbe) -> Job:
    if request.top_logprobs and not request.logprobs:
        raise InvalidRequest("top_logprobs", "needs logprobs to be true")
    tokenizer = context.need_tokenizer("messages")
    dialect = dialects.of(tokenizer.template)
    chat = chat_of(request, tokenizer.template, dialect)
    think = _think_tags(chat, tokenizer)
    constraint = constraint_of(request)
    if form := _tool_format(request, dialect):
        constraint = tool_constraint(request, constraint, form, tokenizer)
    names = {tool.function.name for tool in request.tools}

    def new_writer(_number: int, index: int) -> ChatWriter:
        return ChatWriter(
            index,
            request,
            MessageParser(think, form, names) if think or form else None,
            TokenFormatter(tokenizer, request.return_tokens_as_token_ids),
            echo=_echo(request, chat),
            short_ids=form is not None and form.short_ids,
        )

    kind = "chat.completion.chunk" if request.stream else "chat.completion"
    head = job.new_head("chatcmpl-", kind, request, context)
    logprobs = request.top_logprobs if request.logprobs else None
    params = job.sampling_of(request, constraint, logprobs=logprobs)
    spoken = form.markers if form else frozenset()
    call = job.call_of(chat, params, request, context, head, kept_special_tokens=spoken)
    aliases = _ALIASES | job.aliases_of(request, constraint)
    with aliased(aliases):
        ids = job.prompt_ids(call, request, context)
    return Job(
        request=request,
        head=head,
        calls=[call],
        prompt_tokens=[len(ids)],
        new_writer=new_writer,
        preamble=partial(_about_prompt, request, ids),
        aliases=aliases,
    )


def _tool_format(request: ChatRequest, dialect: TemplateCapabilities) -> ToolFormat | None:
    """How the reply's calls are written, if it may have any."""
    forced = request.tool_choice not in ("auto", "none")
    if not offered_tools(request):
        if forced:
            raise InvalidRequest("tool_choice", "asks for a call, but no tools are given")
        return None
    if dialect.format is None and not forced:
        reason = (
            '"auto" needs a format of tool calls that Octavo can read, and this model\'s template '
            'teaches none; name a function, use "required", or set --tool-call-parser'
        )
        raise InvalidRequest("tool_choice", reason)
    return dialect.format or PLAIN_JSON


def _think_tags(chat: Chat, tokenizer: Tokenizer) -> ThinkTags | None:
    """Asks the question that `prepare` asks, so that parser and grammar agree on the answer."""
    if not (tokenizer.template.reasons or chat.continue_final_message):
        return None
    tail = tokenizer.template.render(clean_chat(chat))[-_TAIL_CHARS:]
    thinking = reasoning_mode_after(tokenizer.encode(tail, False), tokenizer, chat=True)
    if thinking == "never":
        return None
    return ThinkTags("" if thinking == "open" else THINK_OPEN, THINK_CLOSE)


def _echo(request: ChatRequest, chat: Chat) -> str:
    last = chat.messages[-1]
    return str(last["content"]) if request.echo and last["role"] == "assistant" else ""


def _about_prompt(request: ChatRequest, ids: list[int], first: Delta) -> PromptFields:
    fields: PromptFields = {}
    if request.return_token_ids:
        fields["prompt_token_ids"] = ids
    if request.prompt_logprobs is not None:
        fields["prompt_logprobs"] = ranked_logprobs(first.prompt_logprobs, request.prompt_logprobs)
    return fields
