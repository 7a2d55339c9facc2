"""From the `SamplingParams` that a caller gave to the `Sampling` that a worker can trust.

A setting comes from the request if it is there, else from the model's generation_config.json,
else from the defaults below.
"""

import secrets
from collections.abc import Mapping, Set
from typing import Any

from octavo_core.api import checks, limits
from octavo_core.api.sampling_params import SamplingParams
from octavo_core.errors import ContextTooLong, InvalidRequest
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Sampling

# name: (default, least, most). The bounds keep every logit finite in float32.
_NUMBERS = {
    "temperature": (1.0, 0.0, 100.0),
    "top_p": (1.0, 0.0, 1.0),
    "min_p": (0.0, 0.0, 1.0),
    "presence_penalty": (0.0, -2.0, 2.0),
    "frequency_penalty": (0.0, -2.0, 2.0),
    "repetition_penalty": (1.0, 0.01, 100.0),
}
_MAX_BIAS = 100.0
# A temperature or top_p below this leaves only the best token, and would underflow in a kernel.
_GREEDY_BELOW = 1e-6
_SEED_BITS = 53  # so that a client that reads JSON numbers as doubles can send the seed back


def resolve_sampling(
    params: SamplingParams, model_spec: ModelSpec, eos_ids: Set[int], prompt_tokens: int
) -> Sampling:
    """Check every field but the grammar and the text options, and fill in what is missing."""
    numbers: dict[str, Any] = {n: _setting(n, getattr(params, n), model_spec) for n in _NUMBERS}
    if min(numbers["temperature"], numbers["top_p"]) < _GREEDY_BELOW:
        numbers |= {"temperature": 0.0, "top_p": 1.0}
    max_tokens = _max_tokens(params, model_spec, prompt_tokens)
    min_tokens = checks.integer("min_tokens", _or(params.min_tokens, 0), 0, max_tokens)
    stop_ids = _stop_ids(params, model_spec, eos_ids)
    if min_tokens and len(stop_ids) == model_spec.vocab_size:
        raise InvalidRequest("min_tokens", "cannot be met when every token is a stop token")
    seed = _or(params.seed, secrets.randbits(_SEED_BITS))
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=min_tokens,
        top_k=_top_k(params, model_spec),
        seed=checks.integer("seed", seed, -checks.INT64_MAX - 1, checks.INT64_MAX),
        stop_ids=stop_ids,
        logit_bias=_logit_bias(_or(params.logit_bias, {}), model_spec),
        logprobs=_alternatives("logprobs", params.logprobs, model_spec),
        prompt_logprobs=_alternatives("prompt_logprobs", params.prompt_logprobs, model_spec),
        **numbers,
    )


def _or(value: object, default: object) -> object:
    return default if value is None else value


def _setting(name: str, given: object, model_spec: ModelSpec) -> float:
    ours, least, most = _NUMBERS[name]
    if given is not None:
        return checks.number(name, given, least, most)
    return _models_default(name, model_spec, least, most, otherwise=ours)


def _models_default(
    name: str, model_spec: ModelSpec, least: float, most: float, otherwise: float
) -> float:
    """A model's odd value is passed over, since no caller should be refused for it."""
    value = model_spec.sampling_defaults.get(name, otherwise)
    return float(value if least <= value <= most else otherwise)


def _max_tokens(params: SamplingParams, model_spec: ModelSpec, prompt_tokens: int) -> int:
    room = model_spec.max_model_len - prompt_tokens
    context = f"the model's context of {model_spec.max_model_len} tokens (--max-model-len)"
    if room < 1:
        raise ContextTooLong("prompt", f"its {prompt_tokens} tokens leave no room in {context}")
    if params.max_tokens is None:
        return room
    max_tokens = checks.integer("max_tokens", params.max_tokens, 1)
    if max_tokens > room:
        total = f"{prompt_tokens} prompt tokens and {max_tokens} more make"
        raise ContextTooLong("max_tokens", f"{total} {prompt_tokens + max_tokens}, past {context}")
    return max_tokens


def _top_k(params: SamplingParams, model_spec: ModelSpec) -> int:
    given = _or(
        params.top_k,
        int(_models_default("top_k", model_spec, 0, model_spec.vocab_size, otherwise=0)),
    )
    top_k = checks.integer("top_k", given, -1, checks.INT64_MAX)
    return top_k if 0 < top_k < model_spec.vocab_size else 0


def _stop_ids(params: SamplingParams, model_spec: ModelSpec, eos_ids: Set[int]) -> frozenset[int]:
    given = _or(params.stop_token_ids, ())
    given = list(given) if isinstance(given, Set) else given
    own = checks.token_ids("stop_token_ids", given, limits.MAX_STOP_IDS, model_spec.vocab_size)
    ignore_eos = checks.boolean("ignore_eos", _or(params.ignore_eos, False))
    return frozenset(own.tolist()).union(() if ignore_eos else eos_ids)


def _logit_bias(biases: object, model_spec: ModelSpec) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise checks.wrong_type("logit_bias", "a mapping from token ids to numbers", biases)
    ids = checks.token_ids(
        "logit_bias", biases.keys(), limits.MAX_LOGIT_BIASES, model_spec.vocab_size
    )
    values = (checks.number("logit_bias", bias, -_MAX_BIAS, _MAX_BIAS) for bias in biases.values())
    return dict(zip(ids.tolist(), values, strict=True))


def _alternatives(field: str, count: object, model_spec: ModelSpec) -> int | None:
    if count is None:
        return None
    return checks.integer(field, count, 0, min(limits.MAX_LOGPROBS, model_spec.vocab_size))
