"""A dataclass and its message cannot drift apart."""

from collections.abc import Sequence
from dataclasses import field, make_dataclass

import pytest

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol.converter import Converter, SchemaMismatch
from octavo_core.protocol.request import Ints


@pytest.mark.parametrize(
    ("declared", "complaint"),
    [
        ([("requests", int), ("adapter", str)], "has adapter"),
        ([], "has requests"),
        ([("requests", float)], "Granted.requests cannot carry"),
        ([("requests", Ints)], "Granted.requests cannot carry"),
        ([("requests", Sequence[int])], "Granted.requests cannot carry"),
        ([("requests", int | None, field(default=None))], "Granted.requests cannot carry"),
        ([("requests", int, field(default=1))], "Granted.requests must be optional"),
    ],
)
def test_a_disagreement_is_refused_before_any_message(declared, complaint):
    with pytest.raises(SchemaMismatch, match=complaint):
        Converter(make_dataclass("Count", declared), pb.Granted)


def test_a_disagreement_inside_a_nested_message_is_refused_too():
    chunk = make_dataclass("Chunk", [("data", bytes), ("checksum", int)])
    message = make_dataclass("Message", [("tokenizer", chunk)])
    others = set(pb.FromWorker.DESCRIPTOR.fields_by_name) - {"tokenizer"}
    with pytest.raises(SchemaMismatch, match="has checksum"):
        Converter(message, pb.FromWorker, envelope=others)
