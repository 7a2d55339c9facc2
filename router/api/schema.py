"""The bases of every API's request schemas."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, model_validator


class Fields(BaseModel):
    """A JSON object in which null means absent and an unknown field is refused by name.

    Clients send many fields that ask for nothing, so two kinds pass without being declared.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Fields that could not change the reply, whatever their value.
    ignored: ClassVar[frozenset[str]] = frozenset()
    # Features that Octavo lacks, each with the values that leave it off.
    neutral: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {
            name: value
            for name, value in given.items()
            if not (value is None or name in cls.ignored or value in cls.neutral.get(name, ()))
        }


class Annotatable(Fields):
    """Part of a conversation. Clients send our replies back with notes of their own attached."""

    model_config = ConfigDict(extra="ignore")
