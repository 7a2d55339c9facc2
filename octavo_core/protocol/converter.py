"""Converts between a dataclass and the protobuf message that has the same fields.

The conversion of each field is worked out once, from its annotation and its descriptor. A field
that one side lacks, or whose types disagree, raises `SchemaMismatch` then, so none can be dropped.
As `dataclasses` does for `__init__`, it then compiles one expression for each direction: a loop
over the fields takes twice as long to encode a plan.

| Annotation                                | Protobuf field                         |
|-------------------------------------------|----------------------------------------|
| int, float, bool, str, bytes              | a scalar of that kind                  |
| a StrEnum                                 | string                                 |
| NDArray[T]                                | bytes, packed little-endian            |
| a dataclass                               | a message, or map<string, double>      |
| X or None, or a default that is not zero  | `optional`                             |
| Sequence[X], tuple[X, ...], frozenset[X]  | `repeated`                             |
| Mapping[K, X]                             | a map                                  |
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import MISSING, Field, asdict, fields, is_dataclass
from enum import StrEnum
from types import NoneType, UnionType
from typing import (
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass
from numpy.typing import NDArray

from octavo_core.protocol.request import Logprobs

T = TypeVar("T")
M = TypeVar("M", bound=Message)
Convert = Callable[[Any], Any]
Descriptor = Any  # a FieldDescriptor, whose class depends on protobuf's backend

_SCALARS = {
    FieldDescriptor.TYPE_INT32: int,
    FieldDescriptor.TYPE_INT64: int,
    FieldDescriptor.TYPE_UINT64: int,
    FieldDescriptor.TYPE_DOUBLE: float,
    FieldDescriptor.TYPE_BOOL: bool,
    FieldDescriptor.TYPE_STRING: str,
    FieldDescriptor.TYPE_BYTES: bytes,
}
_COLLECTIONS: dict[Any, type] = {Sequence: list, tuple: tuple, frozenset: frozenset}
# Arrays travel flat. These build a value whose arrays have more than one dimension.
_CONSTRUCTORS: dict[type, Callable[..., Any]] = {Logprobs: Logprobs.from_flat}


class SchemaMismatch(TypeError):
    """A dataclass and its message in internal.proto disagree."""


class _Conversion(NamedTuple):
    """None where protobuf takes or gives the value as it is."""

    encode: Convert | None = None
    decode: Convert | None = None


class _Source(NamedTuple):
    """One field's part of each expression."""

    encoded: str  # a keyword argument of the message
    decoded: str  # a keyword argument of the dataclass


class Converter(Generic[T, M]):
    """`elsewhere` names fields of the dataclass that travel in another message, and `envelope`
    fields of the message that are not the dataclass's. The caller passes those by keyword.

    Decoding raises ValueError if a field holds what its type cannot.
    """

    def __init__(
        self,
        cls: type[T],
        message_class: type[M],
        *,
        elsewhere: Collection[str] = (),
        envelope: Collection[str] = (),
    ) -> None:
        own = [each for each in _fields(cls) if each.name not in elsewhere]
        hints, descriptors = get_type_hints(cls), message_class.DESCRIPTOR.fields_by_name
        if odd := {each.name for each in own} ^ (set(descriptors) - set(envelope)):
            raise SchemaMismatch(
                f"Only one of the dataclass {cls.__name__} and the message "
                f"{message_class.__name__} has {', '.join(sorted(odd))}. Change "
                "protos/internal.proto to match, and run scripts/generate_stubs.py."
            )
        scope: dict[str, Any] = {"Value": _CONSTRUCTORS.get(cls, cls), "Message": message_class}
        sources = [_source(each, hints[each.name], descriptors[each.name], scope) for each in own]
        encoded = ", ".join(source.encoded for source in sources)
        decoded = ", ".join(source.decoded for source in sources)
        self.encode: Callable[Concatenate[T, ...], M]
        self.encode = eval(f"lambda value, **envelope: Message({encoded}, **envelope)", scope)
        # Protobuf takes this for a message inside another, and builds that in place with no copy.
        self.write: Callable[[T], dict[str, Any]] = eval(f"lambda value: dict({encoded})", scope)
        self.decode: Callable[Concatenate[M, ...], T]
        self.decode = eval(f"lambda message, **elsewhere: Value({decoded}, **elsewhere)", scope)
        # The decoded fields by name, to pass on as another converter's `elsewhere`.
        self.read: Callable[[M], dict[str, Any]] = eval(f"lambda message: dict({decoded})", scope)


def _fields(cls: Any) -> tuple[Field[Any], ...]:
    return fields(cls)


def _source(field: Field[Any], hint: Any, descriptor: Descriptor, scope: dict[str, Any]) -> _Source:
    """Spell out one field, and add the names that it uses to `scope`."""
    name, default = field.name, field.default
    encode, decode = _field(field, hint, descriptor)
    scope |= {f"encode_{name}": encode, f"decode_{name}": decode, f"default_{name}": default}
    encoded = f"encode_{name}(value.{name})" if encode else f"value.{name}"
    decoded = f"decode_{name}(message.{name})" if decode else f"message.{name}"
    if descriptor.has_presence and default is not MISSING:
        decoded = f"{decoded} if message.HasField({name!r}) else default_{name}"
    if default is None:
        encoded = f"{encoded} if value.{name} is not None else None"
    return _Source(f"{name}={encoded}", f"{name}={decoded}")


def _field(field: Field[Any], hint: Any, descriptor: Descriptor) -> _Conversion:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType) and arguments[1:] == (NoneType,):
        _require(descriptor.has_presence and field.default is None, hint, descriptor)
        return _single(arguments[0], descriptor)
    if _is_map(descriptor):
        return _map(hint, descriptor)
    if descriptor.is_repeated:
        _require(origin in _COLLECTIONS, hint, descriptor)
        return _repeated(_COLLECTIONS[origin], _single(arguments[0], descriptor))
    if not descriptor.has_presence and field.default not in (MISSING, descriptor.default_value):
        # A peer of an earlier release does not send a new field, and it would be read as zero.
        raise SchemaMismatch(f"{descriptor.full_name} must be optional: its default is not zero.")
    return _single(hint, descriptor)


def _single(hint: Any, descriptor: Descriptor) -> _Conversion:
    scalar = _SCALARS.get(descriptor.type)
    if get_origin(hint) in (np.ndarray, NDArray):
        _require(scalar is bytes, hint, descriptor)
        return _array(_element_type(hint))
    if isinstance(hint, type) and issubclass(hint, StrEnum):
        _require(scalar is str, hint, descriptor)
        return _Conversion(str, hint)
    if isinstance(hint, type) and is_dataclass(hint):
        _require(descriptor.message_type is not None, hint, descriptor)
        nested = Converter(hint, GetMessageClass(descriptor.message_type))
        in_map = descriptor.containing_type.GetOptions().map_entry
        return _Conversion(nested.encode if in_map else nested.write, nested.decode)
    _require(scalar is hint, hint, descriptor)
    return _Conversion()


def _element_type(hint: Any) -> Any:
    """The T of NDArray[T], which numpy may have spelled out as ndarray[shape, dtype[T]]."""
    return _element_type(arguments[-1]) if (arguments := get_args(hint)) else hint


def _array(element: Any) -> _Conversion:
    packed = np.dtype(np.dtype(element).newbyteorder("<").str)  # numpy's own instance, for `is`
    empty = np.empty(0, packed)
    return _Conversion(
        lambda values: (values if values.dtype is packed else values.astype(packed)).tobytes(),
        # A copy, since torch refuses to wrap read-only memory.
        lambda data: np.frombuffer(bytearray(data), packed) if data else empty,
    )


def _repeated(collection: type, item: _Conversion) -> _Conversion:
    encode, decode = item
    # A slice of a repeated field is a list, made in one call rather than one for each item.
    if encode is None or decode is None:
        return _Conversion(None, lambda items: collection(items[:]))
    return _Conversion(
        lambda items: list(map(encode, items)) if items else None,
        lambda items: collection(map(decode, items[:])) if items else collection(),
    )


def _map(hint: Any, descriptor: Descriptor) -> _Conversion:
    key, value = descriptor.message_type.fields
    if isinstance(hint, type) and is_dataclass(hint):
        _require((_SCALARS[key.type], _SCALARS.get(value.type)) == (str, float), hint, descriptor)
        # Statistics by name, of which a peer of another release may know more or fewer.
        names = [each.name for each in _fields(hint)]
        return _Conversion(asdict, lambda got: hint(**{n: got[n] for n in names if n in got}))
    _require(get_origin(hint) is Mapping, hint, descriptor)
    _single(get_args(hint)[0], key)
    encode, decode = _single(get_args(hint)[1], value)
    return _Conversion(_each_value(encode) if encode else None, _each_value(decode))


def _each_value(convert: Convert | None) -> Convert:
    # Most maps are empty, and to iterate over even an empty one of protobuf's is slow.
    if convert is None:
        return lambda items: dict(items) if items else {}
    return lambda items: {key: convert(items[key]) for key in items} if items else {}


def _is_map(descriptor: Descriptor) -> bool:
    return bool(descriptor.message_type and descriptor.message_type.GetOptions().map_entry)


def _require(agreed: bool, hint: Any, descriptor: Descriptor) -> None:
    if not agreed:
        raise SchemaMismatch(f"{descriptor.full_name} cannot carry a field of type {hint}.")
