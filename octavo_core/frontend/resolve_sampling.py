"""From the `SamplingParams` that a caller gave to the `Sampling` that a worker can trust.

A setting comes from the request if it is there, else from the model's generation_config.json,
else from the default in its field of `SamplingParams`.
"""

import secrets
from collections.abc import Mapping, Set
from copy import copy
from dataclasses import Field, fields
from typing import Any, get_args

from octavo_core.api import checks, limits
from octavo_core.api.sampling_params import SCALAR_FIELDS, SamplingParams
from octavo_core.errors import ContextTooLong, InvalidRequest
from octavo_core.protocol.replica import ModelSpec
from octavo_core.protocol.request import Sampling

_TYPES = {field.name: get_args(field.type)[0] for field in SCALAR_FIELDS}  # int, float or bool
# A number or switch that `Sampling` has under the same name goes to the worker.
_FOR_THE_WORKER = tuple(field.name for field in fields(Sampling) if field.name in _TYPES)
_MAX_BIAS = 100.0
# A temperature or top_p below this leaves only the best token, and would underflow in a kernel.
_GREEDY_BELOW = 1e-6
_SEED_BITS = 53  # so that a client that reads JSON numbers as doubles can send the seed back


def with_defaults(params: object, model_spec: ModelSpec) -> SamplingParams:
    """Check every number and switch against its bounds, and fill in those that have a default."""
    if not isinstance(params, SamplingParams):
        raise checks.wrong_type("sampling", "SamplingParams", params)
    filled = copy(params)
    scalars = vars(filled)  # every call comes here, and `replace` takes several times as long
    for field in SCALAR_FIELDS:
        given = getattr(params, field.name)
        scalars[field.name] = _default(field, model_spec) if given is None else _check(field, given)
    return filled


def _check(field: Field[Any], given: object) -> Any:
    if (kind := _TYPES[field.name]) is bool:
        return checks.boolean(field.name, given)
    check = checks.integer if kind is int else checks.number
    return check(field.name, given, field.metadata["least"], field.metadata["most"])


def _default(field: Field[Any], model_spec: ModelSpec) -> Any:
    """A model's odd value is passed over, since no caller should be refused for it."""
    rules = field.metadata
    if rules["default"] is None or "least" not in rules:
        return rules["default"]
    value = model_spec.sampling_defaults.get(field.name, rules["default"])
    in_bounds = rules["least"] <= value <= rules["most"]
    return _TYPES[field.name](value if in_bounds else rules["default"])


def resolve_sampling(
    params: SamplingParams, model_spec: ModelSpec, eos_ids: Set[int], prompt_tokens: int
) -> Sampling:
    """Apply the rules that depend on the model or the prompt to the result of `with_defaults`."""
    vocab_size = model_spec.vocab_size
    values = {name: getattr(params, name) for name in _FOR_THE_WORKER}
    values["max_tokens"] = _max_tokens(params, model_spec, prompt_tokens)
    checks.integer("min_tokens", params.min_tokens, 0, values["max_tokens"])
    for name in ("logprobs", "prompt_logprobs"):
        checks.integer(name, values[name] or 0, 0, vocab_size)
    if min(values["temperature"], values["top_p"]) < _GREEDY_BELOW:
        values |= {"temperature": 0.0, "top_p": 1.0}
    if not 0 < values["top_k"] < vocab_size:
        values["top_k"] = 0
    if params.seed is None:
        values["seed"] = secrets.randbits(_SEED_BITS)
    stop_ids = _stop_ids(params.stop_token_ids, vocab_size)
    stop_ids = stop_ids if params.ignore_eos else stop_ids.union(eos_ids)
    if params.min_tokens and len(stop_ids) == vocab_size:
        raise InvalidRequest("min_tokens", "cannot be met when every token is a stop token")
    logit_bias = _logit_bias(params.logit_bias, vocab_size)
    return Sampling(**values, stop_ids=stop_ids, logit_bias=logit_bias)


def check_room(prompt_tokens: int, model_spec: ModelSpec) -> None:
    if prompt_tokens >= model_spec.max_model_len:
        reason = f"its {prompt_tokens} tokens leave no room in {context_in_words(model_spec)}"
        raise ContextTooLong("prompt", reason)


def context_in_words(model_spec: ModelSpec) -> str:
    return f"the model's context of {model_spec.max_model_len} tokens (--max-model-len)"


def _max_tokens(params: SamplingParams, model_spec: ModelSpec, prompt_tokens: int) -> int:
    check_room(prompt_tokens, model_spec)
    given, remaining = params.max_tokens, model_spec.max_model_len - prompt_tokens
    if given is None:
        default = int(model_spec.sampling_defaults.get("max_tokens", remaining))
        return min(max(default, params.min_tokens or 0), remaining)
    if given > remaining:
        total = f"{prompt_tokens} prompt tokens and {given} more make {prompt_tokens + given}"
        raise ContextTooLong("max_tokens", f"{total}, past {context_in_words(model_spec)}")
    return given


def _stop_ids(given: object, vocab_size: int) -> frozenset[int]:
    if given is None:
        return frozenset()
    given = list(given) if isinstance(given, Set) else given
    ids = checks.token_ids("stop_token_ids", given, limits.MAX_STOP_IDS, vocab_size)
    return frozenset(ids.tolist())


def _logit_bias(biases: object, vocab_size: int) -> dict[int, float]:
    if biases is None:
        return {}
    if not isinstance(biases, Mapping):
        raise checks.wrong_type("logit_bias", "a mapping from token ids to numbers", biases)
    ids = checks.token_ids("logit_bias", biases.keys(), limits.MAX_LOGIT_BIASES, vocab_size)
    values = (checks.number("logit_bias", bias, -_MAX_BIAS, _MAX_BIAS) for bias in biases.values())
    return dict(zip(ids.tolist(), values, strict=True))
