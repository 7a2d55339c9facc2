"""The lists that say which tokens a request may draw, and whose logprobs it is told."""

from collections.abc import Set
from dataclasses import replace

from octavo_core.api import checks, limits
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import InvalidRequest
from octavo_core.frontend.prompt_tokens import need_tokenizer
from octavo_core.protocol.request import BadWord, Sampling
from octavo_core.text.tokenizer import Tokenizer


def with_token_lists(
    sampling: Sampling, params: SamplingParams, tokenizer: Tokenizer | None, vocab_size: int
) -> Sampling:
    """Check and add `allowed_token_ids`, `bad_words` and `logprob_token_ids`. Empty is off."""
    if params.logprob_token_ids is not None:
        given = _listed(params.logprob_token_ids)
        ids = checks.token_ids("logprob_token_ids", given, limits.MAX_LOGPROBS, vocab_size)
        if wanted := tuple(dict.fromkeys(ids.tolist())):
            sampling = replace(sampling, logprob_token_ids=wanted, logprobs=len(wanted))
    if params.allowed_token_ids is not None:
        given = _listed(params.allowed_token_ids)
        ids = checks.token_ids("allowed_token_ids", given, limits.MAX_ALLOWED_IDS, vocab_size)
        sampling = replace(sampling, allowed_token_ids=frozenset(ids.tolist()))
    if params.bad_words is not None:
        words = _bad_words(_listed(params.bad_words), tokenizer, vocab_size)
        sampling = replace(sampling, bad_words=words)
    if sampling.allowed_token_ids or sampling.bad_words:
        _check_a_token_is_left(sampling, vocab_size)
    return sampling


def _listed(given: object) -> object:
    return list(given) if isinstance(given, Set) else given


def _bad_words(given: object, tokenizer: Tokenizer | None, vocab_size: int) -> tuple[BadWord, ...]:
    listed = checks.sequence("bad_words", given, limits.MAX_BAD_WORDS)
    words = [checks.text("bad_words", word, limits.MAX_BAD_WORD_CHARS) for word in listed]
    if not words:
        return ()
    if not all(words):
        raise InvalidRequest("bad_words", "a word may not be empty")
    checks.text("bad_words", "".join(words), limits.MAX_BAD_WORD_CHARS)
    encode = need_tokenizer(tokenizer, "bad_words").encode
    texts = (text for word in words for text in _spellings(word))
    sequences = dict.fromkeys(tuple(encode(text, add_special_tokens=False)) for text in texts)
    if (total := sum(map(len, sequences))) > limits.MAX_BAD_WORD_TOKENS:
        reason = f"with and without a space before each, they make {total} tokens"
        raise InvalidRequest("bad_words", f"{reason}; the limit is {limits.MAX_BAD_WORD_TOKENS}")
    # A tokenizer may know tokens that the model has no logit for, and so never draws.
    return tuple(BadWord(ids) for ids in sequences if ids and max(ids) < vocab_size)


def _spellings(word: str) -> list[str]:
    """A word has other tokens after a space than at the start of a line."""
    bare = word.lstrip(" ")
    return [bare, " " + bare] if bare else [word]


def _check_a_token_is_left(sampling: Sampling, vocab_size: int) -> None:
    """Whatever the output so far, one token must remain to be drawn."""
    allowed = sampling.allowed_token_ids
    field = "allowed_token_ids" if allowed else "bad_words"
    if sampling.grammar:
        reason = "cannot be combined with structured output or a forced or strict tool call"
        raise InvalidRequest(field, reason)
    at_risk = {word.token_ids[-1] for word in sampling.bad_words}
    at_risk |= sampling.stop_ids if sampling.min_tokens else set()
    if allowed <= at_risk if allowed else len(at_risk) >= vocab_size:
        reason = "must leave a token that ends no bad word and, with min_tokens, is no stop token"
        raise InvalidRequest(field, reason)
