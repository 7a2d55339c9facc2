"""Sampling settings as a caller gives them.

This is the one list of them. Validation, the gRPC codec and the HTTP schemas go by its fields, so
a new number or switch needs no line in any of those.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import wraps
from typing import Any, Self, TypeVar

from octavo_core.api.limits import INT32_MAX, INT64_MAX, MAX_CHOICES, MAX_LOGPROBS
from octavo_core.api.vllm_arguments import SAMPLING_RULES, convert
from octavo_core.errors import InvalidRequest

T = TypeVar("T")


def _number(least: float, most: float, *, default: float | None) -> Any:
    """The bounds are inclusive. `default` applies when the model's files name none either."""
    return field(default=None, metadata={"default": default, "least": least, "most": most})


def _switch(*, default: bool) -> Any:
    return field(default=None, metadata={"default": default})


def _grammar() -> Any:
    return field(default=None, metadata={"grammar": True})


def _with_vllm_arguments(cls: type[T]) -> type[T]:
    own_init = cls.__init__

    @wraps(own_init)
    def init(self: T, **given: Any) -> None:
        own = SAMPLING_RULES.keys().isdisjoint(given)
        own_init(self, **(given if own else convert(given, SAMPLING_RULES)))

    cls.__init__ = init  # type: ignore[method-assign, assignment]
    return cls


@_with_vllm_arguments
@dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """How to generate. A field left at None takes the model's default, then Octavo's."""

    # The bounds of the floats keep every logit finite in float32.
    max_tokens: int | None = _number(1, INT32_MAX, default=None)
    min_tokens: int | None = _number(0, INT32_MAX, default=0)
    temperature: float | None = _number(0, 100, default=1)
    top_p: float | None = _number(0, 1, default=1)
    top_k: int | None = _number(-1, INT64_MAX, default=0)
    min_p: float | None = _number(0, 1, default=0)
    seed: int | None = _number(-INT64_MAX - 1, INT64_MAX, default=None)
    n: int | None = _number(1, MAX_CHOICES, default=1)
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = _switch(default=False)
    include_stop_str_in_output: bool | None = _switch(default=False)
    skip_special_tokens: bool | None = _switch(default=True)
    presence_penalty: float | None = _number(-2, 2, default=0)
    frequency_penalty: float | None = _number(-2, 2, default=0)
    repetition_penalty: float | None = _number(0.01, 100, default=1)
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    logprob_token_ids: Sequence[int] | None = None
    logprobs: int | None = _number(0, MAX_LOGPROBS, default=None)
    prompt_logprobs: int | None = _number(0, MAX_LOGPROBS, default=None)
    # At most one of these four.
    json_schema: str | Mapping[str, Any] | None = _grammar()
    regex: str | None = _grammar()
    choice: Sequence[str] | None = _grammar()
    lark_grammar: str | None = _grammar()

    def __setattr__(self, name: str, value: Any) -> None:
        """Scripts change their parameters between calls. A name that nothing reads is refused."""
        if name in self.__dataclass_fields__:
            self.__dict__[name] = value
        elif name in SAMPLING_RULES:
            if SAMPLING_RULES[name] is SAMPLING_RULES["structured_outputs"]:
                self.__dict__.update(dict.fromkeys(GRAMMAR_NAMES))
            self.__dict__.update(convert({name: value, "n": self.n}, SAMPLING_RULES))
        else:
            raise AttributeError(f"SamplingParams has no field called {name}")

    def clone(self) -> Self:
        return deepcopy(self)


SCALAR_FIELDS = tuple(each for each in fields(SamplingParams) if "default" in each.metadata)
GRAMMAR_NAMES = tuple(each.name for each in fields(SamplingParams) if "grammar" in each.metadata)


def grammar_field(params: SamplingParams) -> str | None:
    """Which kind of constraint is set, if any."""
    given = [name for name in GRAMMAR_NAMES if getattr(params, name) is not None]
    if len(given) > 1:
        raise InvalidRequest(given[1], f"cannot be combined with {given[0]}")
    return given[0] if given else None
