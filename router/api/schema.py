"""The base of every API's request schemas, which decides what becomes of an undeclared field."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from octavo_core.chat.image_parts import is_image, why_unsupported

T = TypeVar("T")
JsonObject = dict[str, Any]

UNSUPPORTED = "is not supported; leave it out"


class Fields(BaseModel):
    """A JSON object in which null means absent.

    An undeclared field has no effect, and `unknown_fields` reports it. Three kinds are exceptions.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    # Not reported, since they could not change the reply whatever their value.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Features that Octavo lacks, each with the values that leave it off. Those are not reported.
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {}
    # Features without which the reply would be wrong, each with the reason to refuse it.
    refused: ClassVar[Mapping[str, str]] = {}

    unknown: SkipJsonSchema[tuple[str, ...]] = Field(default=(), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _set_undeclared_aside(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        declared, kept, unknown = _declared_names(cls), {}, []
        for name, value in given.items():
            if value is None or name in cls.ignored or value in cls.neutral.get(name, ()):
                continue
            if name in declared:
                kept[name] = value
            elif name in cls.refused:
                raise refusal(name, cls.refused[name])
            else:
                unknown.append(name)
        return {**kept, "unknown": unknown} if unknown else kept


@cache
def _declared_names(shape: type[Fields]) -> frozenset[str]:
    names = (field.alias or name for name, field in shape.model_fields.items())
    return frozenset(names) - {"unknown"}


def unknown_fields(request: Fields, prefix: str = "") -> Iterator[str]:
    """The path of each undeclared field, at any depth, such as `messages[2].note`."""
    yield from (prefix + name for name in request.unknown)
    for name in sorted(request.model_fields_set):
        value = getattr(request, name)
        if isinstance(value, Fields):
            yield from unknown_fields(value, f"{prefix}{name}.")
        elif isinstance(value, list) and value and not isinstance(value[0], int):  # no token ids
            for index, item in enumerate(value):
                if isinstance(item, Fields):
                    yield from unknown_fields(item, f"{prefix}{name}[{index}].")


def tagged(default: str) -> BeforeValidator:
    """For a union that is told apart by `type`, which clients leave out when it is `default`."""

    def with_type(given: Any) -> Any:
        if isinstance(given, dict) and given.get("type") is None:
            return {**given, "type": default}
        return given

    return BeforeValidator(with_type)


def most_keys(most: int) -> BeforeValidator:
    """Pydantic would check an object's length last, and report every one of its bad entries."""

    def check(given: Any) -> Any:
        if isinstance(given, dict) and len(given) > most:
            raise PydanticCustomError("refused", f"has {len(given)} items; the limit is {most}")
        return given

    return BeforeValidator(check)


def _refuse_other_media(part: Any) -> Any:
    if isinstance(part, dict) and (reason := why_unsupported(part)):
        raise refusal("type", reason)
    return part


def _refuse_media(part: Any) -> Any:
    if is_image(part):
        raise refusal("type", "images are not supported here; put them in a user's message")
    return _refuse_other_media(part)


def image_tagged(kind: str) -> BeforeValidator:
    """For a part without a `type` that is an image by its key, as in {"image_url": ...}."""
    return BeforeValidator(
        lambda part: {**part, "type": part.get("type") or kind} if is_image(part) else part
    )


NO_OTHER_MEDIA = BeforeValidator(_refuse_other_media)
NO_MEDIA = BeforeValidator(_refuse_media)
BY_TYPE = Field(discriminator="type")


def refusal(name: str, reason: str) -> ValidationError:
    """Raised by a validator, it is reported at that field of the object being validated."""
    fault = PydanticCustomError("refused", reason)
    return ValidationError.from_exception_data("", [{"type": fault, "loc": (name,), "input": None}])


def as_array(items: Iterable[T]) -> list[T]:
    """For a schema's list that nothing but `to_json` reads, and only once."""
    return cast(list[T], items)
