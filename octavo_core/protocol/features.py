"""Features: what a request needs of a replica, by name.

Releases that speak one protocol version may still differ, and protobuf skips a field that it does
not know. So every field of `Request` and `Sampling` that has a default is a feature of the same
name. A request needs those that it has set, and a replica announces those that it can honour.
A new field thus needs nothing here, and never reaches a replica that would ignore it.
"""

from collections.abc import Iterable
from dataclasses import MISSING, fields
from typing import Any

from octavo_core.protocol.request import Request, Sampling


def _defaults(cls: Any) -> dict[str, Any]:
    defaults = {
        each.name: each.default if each.default_factory is MISSING else each.default_factory()
        for each in fields(cls)
    }
    return {name: default for name, default in defaults.items() if default is not MISSING}


_REQUEST_DEFAULTS, _SAMPLING_DEFAULTS = _defaults(Request), _defaults(Sampling)

KNOWN_FEATURES = frozenset({*_REQUEST_DEFAULTS, *_SAMPLING_DEFAULTS})
# A grammar is compiled against the vocabulary, which a model that serves token ids only lacks.
TOKENIZER_FEATURES = frozenset({"grammar"})


def needed_features(requests: Iterable[Request]) -> frozenset[str]:
    needed: list[str] = []
    for request in requests:
        needed += _set_fields(request, _REQUEST_DEFAULTS)
        needed += _set_fields(request.sampling, _SAMPLING_DEFAULTS)
    return frozenset(needed)


def _set_fields(value: object, defaults: dict[str, Any]) -> list[str]:
    return [
        name
        for name, default in defaults.items()
        if (item := getattr(value, name)) is not default and (default is None or item != default)
    ]
