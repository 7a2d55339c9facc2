"""Values of the protocol's dataclasses in which no field has its default and no two are alike."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from itertools import count
from types import UnionType
from typing import Union, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from octavo_core.protocol.request import Logprobs

_numbers = count(2)


def example(hint):
    origin, arguments, number = get_origin(hint), get_args(hint), next(_numbers)
    if is_dataclass(hint):
        hints = get_type_hints(hint)
        values = {field.name: example(hints[field.name]) for field in fields(hint)}
        return Logprobs.from_flat(**values) if hint is Logprobs else hint(**values)
    if origin in (Union, UnionType):
        return example(arguments[0])
    if origin in (np.ndarray, NDArray):
        while get_args(hint):
            hint = get_args(hint)[-1]
        return np.array([number, -number]).astype(hint)
    if origin is Mapping:
        return {example(arguments[0]): example(arguments[1]) for _ in range(2)}
    if origin is not None:
        return (list if origin is Sequence else origin)(example(arguments[0]) for _ in range(2))
    if issubclass(hint, Enum):
        return list(hint)[-1]
    text = f"é{number}"
    return {int: number, float: number + 0.1, bool: True, str: text, bytes: text.encode()}[hint]
