"""From a prompt in any form to the token ids that run: encoded, checked and truncated."""

from collections.abc import Sequence

import numpy as np

from octavo_core.api import checks, limits
from octavo_core.api.call import GenerateInput, ImagePrompt, Prompt
from octavo_core.chat.processor import ChatProcessor
from octavo_core.errors import ContextTooLong, InvalidRequest
from octavo_core.frontend.image_sources import need_image_spec
from octavo_core.frontend.image_tokens import (
    PromptImage,
    PromptTokens,
    counting_images,
    expanded,
    expanded_length,
    with_short_expansions,
)
from octavo_core.frontend.resolve_sampling import check_room, context_in_words
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Ints
from octavo_core.text.placeholders import placeholders_of
from octavo_core.text.tokenizer import Tokenizer

# A thread keeps the GIL for as long as one call converts ids, so a long prompt goes in slices.
SLICE_TOKENS = 4096
# Real text has about four characters a token, so this many for each token of context is suspect.
_SUSPECT_CHARS_PER_TOKEN = 8
_CHEAP_CHARS = 100_000


def prompt_tokens(
    given: GenerateInput,
    chat: ChatProcessor | None,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    images: Sequence[PromptImage],
) -> PromptTokens:
    keep = checked_truncation(given.truncate_prompt_tokens, given.truncation_side)
    if keep == -1:
        keep = max(1, model_spec.max_model_len - int(given.params.max_tokens or 1))
    prompt, special = chat or given.prompt, given.add_special_tokens
    tokens = encode(prompt, model_spec, tokenizer, special, keep is None, images)
    if not len(tokens.ids):
        raise InvalidRequest("prompt", "must have at least one token")
    if keep is None or keep >= len(tokens.ids):
        return tokens
    is_text = isinstance(prompt, str | ChatProcessor | ImagePrompt)
    first = _kept_at_start(tokens.ids, keep, given.truncation_side, tokenizer if is_text else None)
    tokens = tokens.without(first, first + len(tokens.ids) - keep)
    if not len(tokens.ids):
        raise InvalidRequest("truncate_prompt_tokens", "leaves nothing, since no image is cut")
    return tokens


def encode(
    prompt: Prompt | ChatProcessor,
    model_spec: ModelSpec,
    tokenizer: Tokenizer | None,
    add_special: bool,
    must_fit: bool,
    images: Sequence[PromptImage] = (),
) -> PromptTokens:
    if not isinstance(prompt, str | ChatProcessor | ImagePrompt):
        most = limits.MAX_PROMPT_TOKENS
        return PromptTokens(checks.token_ids("prompt", prompt, most, model_spec.vocab_size))
    tokenizer = need_tokenizer(tokenizer, "prompt")
    control_tokens = None
    if isinstance(prompt, ChatProcessor):
        images = prompt.in_prompt_order(images)
        add_special, control_tokens = prompt.add_special_tokens, prompt.control_tokens
        prompt = prompt.prompt
    text = _checked_text(prompt.text if isinstance(prompt, ImagePrompt) else prompt)
    if must_fit:
        _refuse_if_far_too_long(text, model_spec, tokenizer)
    if images:
        spec = need_image_spec(model_spec, "prompt")
        text = with_short_expansions(text, images, placeholders_of(spec, tokenizer))
    add_special = checks.boolean("add_special_tokens", add_special)
    if control_tokens:
        encoded = control_tokens.encode(tokenizer.encode, text, add_special)
    else:
        encoded = tokenizer.encode(text, add_special)
    ids = _checked(encoded, model_spec.vocab_size)
    if not images:
        return PromptTokens(ids)
    with counting_images([image.expansion for image in images]):
        _check_length(expanded_length(ids, images), model_spec if must_fit else None)
    return expanded(ids, images, spec.token_id, tokenizer)


def need_tokenizer(tokenizer: Tokenizer | None, field: str) -> Tokenizer:
    if tokenizer is None:
        raise InvalidRequest(field, "this model has no tokenizer, so it serves token ids only")
    return tokenizer


def checked_truncation(asked: object, side: object) -> int | None:
    """The tokens to keep: None for all, and -1 for as many as fit."""
    keep = None if asked is None else checks.integer("truncate_prompt_tokens", asked, -1)
    if keep == 0:
        raise InvalidRequest("truncate_prompt_tokens", "must be -1 or at least 1")
    if side not in ("left", "right"):
        raise InvalidRequest("truncation_side", 'must be "left" or "right"')
    return keep


def check_size(field: str, utf8_bytes: int) -> None:
    if utf8_bytes > limits.MAX_PROMPT_CHARS:
        reason = f"takes {utf8_bytes} bytes as UTF-8; the limit is {limits.MAX_PROMPT_CHARS}"
        raise InvalidRequest(field, reason)


def _checked_text(given: str) -> str:
    text = checks.text("prompt", given, limits.MAX_PROMPT_CHARS)
    check_size("prompt", len(text.encode()))
    return text


def _check_length(length: int, must_fit: ModelSpec | None) -> None:
    if must_fit:
        check_room(length, must_fit)
    if length > limits.MAX_PROMPT_TOKENS:
        reason = f"has {length} tokens; the limit is {limits.MAX_PROMPT_TOKENS}"
        raise ContextTooLong("prompt", reason)


def _checked(encoded: list[int], vocab_size: int) -> Ints:
    """Even a tokenizer's own ids are checked: it may have more tokens than the model has rows."""
    if len(encoded) > limits.MAX_PROMPT_TOKENS:
        reason = f"has {len(encoded)} tokens; the limit is {limits.MAX_PROMPT_TOKENS}"
        raise InvalidRequest("prompt", reason)
    ids = np.empty(len(encoded), np.int32)
    for start in range(0, len(encoded), SLICE_TOKENS):
        ids[start : start + SLICE_TOKENS] = encoded[start : start + SLICE_TOKENS]
    if ids.max(initial=0) >= vocab_size:
        raise InvalidRequest("prompt", f"token ids must be from 0 to {vocab_size - 1}")
    return ids


def _kept_at_start(ids: Ints, keep: int, side: str, tokenizer: Tokenizer | None) -> int:
    """What the tokenizer puts around every text stays: without its BOS, a model goes astray."""
    head, tail = tokenizer.around_text if tokenizer else ([], [])
    if side == "left":
        return len(head) if len(head) < keep and ids[: len(head)].tolist() == head else 0
    has_tail = len(tail) < keep and ids[len(ids) - len(tail) :].tolist() == tail
    return keep - len(tail) if has_tail else keep


def _refuse_if_far_too_long(text: str, model_spec: ModelSpec, tokenizer: Tokenizer) -> None:
    """Spare tokenising megabytes when the start of them is already too much."""
    head = max(_CHEAP_CHARS, _SUSPECT_CHARS_PER_TOKEN * model_spec.max_model_len)
    if (
        len(text) > 2 * head
        and (count := len(tokenizer.encode(text[:head]))) > model_spec.max_model_len
    ):
        context = context_in_words(model_spec)
        raise ContextTooLong("prompt", f"its more than {count} tokens do not fit {context}")
