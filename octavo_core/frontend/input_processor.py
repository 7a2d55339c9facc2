"""The edge: a `GenerateInput` from anyone becomes `Request`s that every service trusts.

Whatever can be wrong with an input is found here, before it has a place in any queue. The work is
blocking and thread-safe; a router does it off its event loop.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from octavo_core.api import checks, limits
from octavo_core.api.call import Chat, GenerateInput, ImagePrompt, Prompt
from octavo_core.api.private_cache import Owner, PrivateCache, owned_by
from octavo_core.api.sampling_params import SamplingParams, grammar_field
from octavo_core.chat.processor import ChatProcessor
from octavo_core.chat.reply.detect import reply_format_of
from octavo_core.chat.reply.known_formats import THINK
from octavo_core.chat.reply.processor import ParserFactory, may_need_grammar
from octavo_core.chat.reply.reasoning import frame_after
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.image_tokens import PromptImage, PromptTokens, counting_images
from octavo_core.frontend.prompt_tokens import encode, prompt_tokens
from octavo_core.frontend.prompt_tokens import need_tokenizer as need_tokenizer
from octavo_core.frontend.resolve_sampling import resolve_sampling, with_defaults
from octavo_core.frontend.token_lists import with_token_lists
from octavo_core.protocol.adapters import AdapterSpec, identity_with
from octavo_core.protocol.hashing import cache_root, hash_blocks
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Ints, Request, Sampling
from octavo_core.settings.parsers import AUTO_PARSERS, Parsers
from octavo_core.structured.grammar import build_grammar
from octavo_core.structured.json_schema import enforceable_schema
from octavo_core.text.control_tokens import without_marks
from octavo_core.text.placeholders import placeholders_of
from octavo_core.text.stops import StopStrings
from octavo_core.text.tokenizer import Tokenizer, all_eos_ids

# One may take a megabyte, and every prompt of a batch has the same.
_stop_automata = PrivateCache[StopStrings](8)


@dataclass(frozen=True, slots=True, kw_only=True)
class Prepared:
    """An input's requests, one for each choice, and how to turn their tokens into text."""

    requests: tuple[Request, ...]  # numbered from 0; `OutputProcessor.attempt` gives them real ids
    model_spec: ModelSpec
    tokenizer: Tokenizer | None = None
    stops: StopStrings | None = None
    keep_stop: bool = False  # whether the text ends after its stop, or before
    eos_ids: frozenset[int] = frozenset()
    skipped_ids: frozenset[int] = frozenset()  # special tokens that add no text
    new_parser: ParserFactory | None = None  # if the reply may hold reasoning or tool calls
    prompt_text: str | None = (
        None  # before truncation and expansion; None for a prompt of token ids
    )
    ignored_fields: tuple[str, ...] = ()  # of no use to this model, such as "reasoning_effort"
    dropped_keywords: tuple[str, ...] = ()  # such as "json_schema.properties.tags.uniqueItems"
    adapter: AdapterSpec | None = None

    @property
    def model_name(self) -> str:
        """As replies give it."""
        return (self.adapter or self.model_spec).name

    @property
    def identity(self) -> str:
        return identity_with(self.model_spec.identity, self.adapter)

    @property
    def prompt(self) -> Ints:
        return self.requests[0].prompt

    @property
    def prompt_lengths(self) -> list[int]:
        """Choices share one prompt. The requests of a pooling call have one each."""
        distinct = self.requests if self.model_spec.pooling else self.requests[:1]
        return [len(request.prompt) for request in distinct]


def prepare(
    given: GenerateInput,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    parsers: Parsers = AUTO_PARSERS,
    adapter: AdapterSpec | None = None,
    images: Sequence[PromptImage] = (),
) -> Prepared:
    """Validate an input and tokenise its prompt, or raise `InvalidRequest` naming the field.

    `images` has one for each of the prompt's `image_sources`.
    """
    checks.text("cache_salt", given.cache_salt, limits.MAX_LABEL_CHARS)
    with owned_by(Owner(given.tenant, given.cache_salt)):
        return _prepare(given, model_spec, tokenizer, parsers, adapter, images)


def _prepare(
    given: GenerateInput,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    parsers: Parsers,
    adapter: AdapterSpec | None,
    images: Sequence[PromptImage],
) -> Prepared:
    params = with_defaults(given.params, model_spec)
    checks.integer("priority", given.priority, -limits.INT32_MAX - 1)
    checks.text("request_id", given.request_id, limits.MAX_LABEL_CHARS)
    stops = _stop_strings(params.stop, tokenizer)

    is_structured = grammar_field(params) is not None
    chat = _chat_processor(given.prompt, model_spec, tokenizer, parsers, is_structured)
    prompt = prompt_tokens(given, chat, model_spec, tokenizer, images)
    eos_ids = frozenset(all_eos_ids(model_spec.eos_ids, tokenizer, model_spec.vocab_size))
    sampling = _sampling(given, params, prompt, model_spec, eos_ids)
    build = partial(_grammar, given, params, chat or prompt.ids, model_spec, tokenizer, parsers)
    try:
        grammar, dropped = build()
    except InvalidRequest as error:
        if error.field.partition(" ")[0] != "tools":
            raise
        grammar, dropped = build(has_failed=True)  # to drop the keyword at fault, or to name it
    if grammar:
        sampling = replace(sampling, grammar=grammar)
    sampling = with_token_lists(sampling, params, tokenizer, model_spec.vocab_size)

    return Prepared(
        requests=_requests(given, model_spec, prompt, sampling, params.n or 1, adapter),
        model_spec=model_spec,
        tokenizer=tokenizer,
        stops=stops,
        keep_stop=bool(params.include_stop_str_in_output),
        eos_ids=eos_ids,
        skipped_ids=_skipped_ids(params, chat, tokenizer, eos_ids),
        new_parser=chat.reply.new_parser if chat else None,
        prompt_text=_prompt_text(chat or given.prompt),
        ignored_fields=chat.ignored_fields if chat else (),
        dropped_keywords=dropped,
        adapter=adapter,
    )


def _sampling(
    given: GenerateInput,
    params: SamplingParams,
    prompt: PromptTokens,
    model_spec: ModelSpec,
    eos_ids: frozenset[int],
) -> Sampling:
    length = len(prompt.ids)
    if given.clamp_max_tokens and params.max_tokens:
        room = model_spec.max_model_len - length
        params = replace(params, max_tokens=min(params.max_tokens, room))
    with counting_images(prompt.spans):
        sampling = resolve_sampling(params, model_spec, eos_ids, length)
    _check_prompt_logprobs(sampling, (params.n or 1) * length)
    return sampling


def needs_grammar(given: GenerateInput) -> bool:
    """Whether `prepare` may have a grammar to compile, which can take seconds."""
    for_tools = isinstance(given.prompt, Chat) and may_need_grammar(given.prompt)
    return for_tools or grammar_field(given.params) is not None


def tokenize(
    prompt: Prompt,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    tool_call_parser: str = "auto",
    *,
    add_special_tokens: bool = True,
    images: Sequence[PromptImage] = (),
) -> Ints:
    """The ids that `prepare` would run for a prompt, whether or not they fit the context."""
    chat = _chat_processor(prompt, model_spec, tokenizer, Parsers(tool_call_parser))
    return encode(chat or prompt, model_spec, tokenizer, add_special_tokens, False, images).ids


def detokenize(token_ids: object, model_spec: ModelSpec, tokenizer: Tokenizer | None) -> str:
    ids = checks.token_ids("tokens", token_ids, limits.MAX_PROMPT_TOKENS, model_spec.vocab_size)
    return need_tokenizer(tokenizer, "tokens").decode(ids.tolist())


def _chat_processor(
    prompt: Prompt,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    parsers: Parsers,
    is_structured: bool = False,
) -> ChatProcessor | None:
    if not isinstance(prompt, Chat):
        return None
    tokenizer = need_tokenizer(tokenizer, "messages")
    if model_spec.template_kwargs and isinstance(prompt.template_kwargs, Mapping):
        variables = {**json.loads(model_spec.template_kwargs), **prompt.template_kwargs}
        prompt = replace(prompt, template_kwargs=variables)
    form = reply_format_of(tokenizer, model_spec.eos_ids, parsers)
    placeholders = placeholders_of(model_spec.images, tokenizer) if model_spec.images else None
    return ChatProcessor(prompt, tokenizer, form, is_structured, placeholders)


def _prompt_text(prompt: Prompt | ChatProcessor) -> str | None:
    if isinstance(prompt, ChatProcessor):
        return without_marks(prompt.prompt)
    if isinstance(prompt, ImagePrompt):
        return prompt.text
    return prompt if isinstance(prompt, str) else None


def _refuse_begun_json(begun: str) -> None:
    """The grammar starts with the reply, so it would write a second value inside the first."""
    if sum(map(begun.count, "{[")) > sum(map(begun.count, "}]")) or begun.strip()[:1] == '"':
        reason = "the last message has begun the JSON, which a schema can only constrain whole"
        raise InvalidRequest("continue_final_message", reason)


def _grammar(
    given: GenerateInput,
    params: SamplingParams,
    prompt: ChatProcessor | Ints,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    parsers: Parsers,
    has_failed: bool = False,
) -> tuple[str, tuple[str, ...]]:
    """The grammar, or "" if the reply is free, and the keywords that it leaves unenforced."""
    chat = prompt if isinstance(prompt, ChatProcessor) else None
    aliases = {}
    dropped: tuple[str, ...] = ()
    if params.json_schema is not None:
        _refuse_begun_json(chat.continued_text if chat else "")
        schema, dropped = enforceable_schema(
            "json_schema", params.json_schema, strict=given.strict_schema, must_be_valid=True
        )
        params = replace(params, json_schema=schema)
    if chat and (for_tools := chat.reply.tool_grammar(params, has_failed)):
        params, aliases["lark_grammar"] = for_tools.params, for_tools.field
        dropped += for_tools.dropped
    if (field := grammar_field(params)) is None:
        return "", ()
    tokenizer = need_tokenizer(tokenizer, field)
    if isinstance(prompt, ChatProcessor):
        frame = prompt.reply.frame()
    else:
        form = reply_format_of(tokenizer, model_spec.eos_ids, parsers)
        frame = frame_after(prompt, form.reasoning or THINK, tokenizer)
    with checks.aliased(aliases):
        return build_grammar(params, model_spec, tokenizer, frame), dropped


def _requests(
    given: GenerateInput,
    model_spec: ModelSpec,
    prompt: PromptTokens,
    sampling: Sampling,
    choices: int,
    adapter: AdapterSpec | None,
) -> tuple[Request, ...]:
    digest = adapter.digest if adapter else ""
    root = cache_root(
        model_spec.identity, salt=given.cache_salt, tenant=given.tenant, adapter=digest
    )
    spans, files = prompt.spans, prompt.files
    hashes = hash_blocks(root, prompt.ids, model_spec.block_size, spans)
    return tuple(
        Request(
            id=index,
            prompt=prompt.ids,
            sampling=replace(sampling, choice=index) if index else sampling,
            cache_root=root,
            prompt_hashes=hashes,
            priority=int(given.priority),
            tenant=given.tenant,
            weight=given.weight,
            label=given.request_id,
            adapter=digest,
            images=spans,
            image_files=files,
        )
        for index in range(choices)
    )


def _check_prompt_logprobs(sampling: Sampling, positions: int) -> None:
    if sampling.prompt_logprobs is None:
        return
    entries = positions * (1 + sampling.prompt_logprobs)
    if entries > limits.MAX_PROMPT_LOGPROBS:
        reason = f"the reply would hold {entries}; the limit is {limits.MAX_PROMPT_LOGPROBS}"
        raise InvalidRequest("prompt_logprobs", reason)


def _stop_strings(stop: object, tokenizer: Tokenizer | None) -> StopStrings | None:
    if stop is None:
        return None
    given = checks.sequence("stop", [stop] if isinstance(stop, str) else stop, limits.MAX_STOPS)
    stops = [checks.text("stop", each, limits.MAX_STOP_CHARS) for each in given]
    if not stops:
        return None
    if not all(stops):
        raise InvalidRequest("stop", "a stop string may not be empty")
    checks.text("stop", "".join(stops), limits.MAX_STOP_CHARS)
    need_tokenizer(tokenizer, "stop")
    return _stop_automata.get(repr(stops), partial(StopStrings, tuple(stops)))


def _skipped_ids(
    params: SamplingParams,
    chat: ChatProcessor | None,
    tokenizer: Tokenizer | None,
    eos_ids: frozenset[int],
) -> frozenset[int]:
    if not params.skip_special_tokens or tokenizer is None:
        return frozenset()
    # Without their markers, reasoning and calls could not be told from the answer.
    kept = set(map(tokenizer.token_id, (*THINK.openings, *THINK.closings)))
    kept.update(chat.reply.marker_ids - eos_ids if chat else ())
    # A stop string that spells a special token could not match without it.
    stops = [params.stop] if isinstance(params.stop, str) else params.stop
    for stop in () if stops is None else stops:
        kept.update(tokenizer.special_ids_in(stop))
    specials = tokenizer.special_ids
    return specials if specials.isdisjoint(kept) else specials - kept
