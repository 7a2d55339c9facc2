"""What a checkpoint says of its quantised weights, in the same terms whichever tool wrote it.

Each tool's config comes down to a list of rules. A rule names some modules, and gives the scheme
that they are stored in, or none for floats. The first rule that names a module holds.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gpu_worker.checkpoint.config import Json
from gpu_worker.checkpoint.tensor_names import stored_names
from octavo_core.api.limits import INT32_MAX

# Which tensors hold a matrix. Each has a reader in `quantization/formats/`.
Layout = Literal["scaled", "awq", "gptq", "gptq_v2"]
Element = Literal["int4", "int8", "fp4", "fp8"]
ScaleType = Literal["float32", "float16", "bfloat16"]


class Unsupported(Exception):
    """Its text ends the sentence "The model is quantised with"."""


@dataclass(frozen=True, kw_only=True)
class Scheme:
    element: Element
    layout: Layout = "scaled"
    group: int | None = None  # inputs that share a scale; None for all of them
    block_rows: int = 1  # outputs that share a group's scale
    scale_type: ScaleType = "float32"  # that its tool gives a group's scale, or that holds it
    zeros: bool = False
    global_scale: bool = False  # the whole matrix has a further scale
    act_order: bool = False  # a group's inputs are no neighbours
    rounds_inputs: bool = False  # it was made for activations of 8 bits or fewer

    def __post_init__(self) -> None:
        if self.group and self.group != 16 and self.group % 32:
            raise Unsupported(f"groups of {self.group} weights (not 16 or a multiple of 32)")


MXFP4 = Scheme(element="fp4", group=32, scale_type="bfloat16")
MXFP8 = Scheme(element="fp8", group=32, scale_type="bfloat16", rounds_inputs=True)
NVFP4 = Scheme(element="fp4", group=16, scale_type="float16", global_scale=True)


@dataclass(frozen=True)
class Rule:
    scheme: Scheme | None
    names: frozenset[str] = frozenset()
    patterns: tuple[re.Pattern[str], ...] = ()  # that match the start of a name

    def covers(self, name: str) -> bool:
        return name in self.names or any(pattern.match(name) for pattern in self.patterns)


def matching(scheme: Scheme | None, *patterns: str) -> Rule:
    return Rule(scheme, patterns=tuple(map(re.compile, patterns)))


def within(scheme: Scheme | None, parts: Iterable[str]) -> Rule:
    """The modules that have one of these between the dots of their name. `*` is a wildcard."""
    choices = "|".join(re.escape(part.strip(".")).replace(r"\*", ".*") for part in parts)
    return matching(scheme, rf"(.*\.)?({choices})(\.|$)") if choices else Rule(scheme)


# What a tool leaves as floats unless its config names it.
EMBEDDINGS = within(None, ["embed_tokens*"])
HEAD = within(None, ["lm_head"])
ROUTERS = within(None, ["gate", "router", "shared_expert_gate"])


@dataclass(frozen=True, kw_only=True)
class QuantizationConfig:
    name: str  # for the log and for errors, such as "AWQ"
    rules: tuple[Rule, ...]  # from the particular to the general
    side_file: Json = field(default_factory=dict)  # what it says outside config.json

    @cached_property
    def schemes(self) -> tuple[Scheme, ...]:
        """Each once, the most general first."""
        return tuple(dict.fromkeys(rule.scheme for rule in self.rules[::-1] if rule.scheme))

    def scheme(self, module: str) -> Scheme | None:
        """None for floats."""
        names = stored_names(module)
        return next((rule.scheme for rule in self.rules if any(map(rule.covers, names))), None)


def strings(said: Json, *keys: str) -> list[str]:
    """The lists of names under these keys, joined. A list may hold lists."""

    def flat(key: str, value: Any) -> list[str]:
        if not isinstance(value, str | list):
            raise TypeError(f"{key} must list names, not {value!r}")
        return [value] if isinstance(value, str) else [s for v in value for s in flat(key, v)]

    return [name for key in keys for name in flat(key, said.get(key) or [])]


def group_size(value: Any) -> int | None:
    """-1 stands for one group to each output."""
    if type(value) is not int or not (value == -1 or 0 < value <= INT32_MAX):
        raise ValueError(f"group_size must be -1 or a positive whole number, not {value!r}")
    return None if value == -1 else value


def block_shape(value: Any) -> tuple[int, int]:
    sides = value if isinstance(value, list) else []
    if len(sides) != 2 or not all(type(side) is int and 0 < side <= INT32_MAX for side in sides):
        raise ValueError(f"a block must be two positive whole numbers, not {value!r}")
    return sides[0], sides[1]


def integers(bits: Any, tool: str) -> Element:
    if bits not in (4, 8):
        raise Unsupported(f"{tool} at {bits!r} bits (not 4 or 8)")
    return "int4" if bits == 4 else "int8"


def require(said: Json, tool: str, **allowed: tuple[object, ...]) -> None:
    """Each of these keys is null, or has one of its values."""
    for key, values in allowed.items():
        value = said.get(key)
        if value is not None and (value.lower() if isinstance(value, str) else value) not in values:
            raise Unsupported(f"{tool} whose {key} is {value!r}")
