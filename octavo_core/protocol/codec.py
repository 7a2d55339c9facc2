"""The internal protocol's messages, to and from the dataclasses that the services work with.

No field is named here but those that give a message its structure. To add one, declare it in the
dataclass and in protos/internal.proto; with only one of the two, this module fails to import.
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields

from google.protobuf.unknown_fields import UnknownFieldSet

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol.converter import Converter
from octavo_core.protocol.features import needed_features
from octavo_core.protocol.plan import Plan, StepResult
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.request import End, Request, Update
from octavo_core.protocol.step_stats import Record

CHUNK_BYTES = 1 << 20

_replica = Converter(ReplicaSpec, pb.Replica)
_load = Converter(Load, pb.Load)
_plan = Converter(Plan, pb.Plan)
_result = Converter(StepResult, pb.StepResult)
_record = Converter(Record, pb.Record)

encode_replica, decode_replica = _replica.encode, _replica.decode
encode_load, decode_load = _load.encode, _load.decode
encode_plan, decode_plan = _plan.encode, _plan.decode
encode_result, decode_result = _result.encode, _result.decode
encode_record, decode_record = _record.encode, _record.decode

# A field of `Request` travels in each Choice or, if the choices share it, once in the Submission.
_PER_CHOICE = set(pb.Choice.DESCRIPTOR.fields_by_name)
_choice = Converter(Request, pb.Choice, elsewhere={f.name for f in fields(Request)} - _PER_CHOICE)
_submission = Converter(
    Request, pb.Submission, elsewhere=_PER_CHOICE, envelope=("replica_id", "choices", "features")
)

# These fields of `Update` travel in parallel lists, and the rest only if one is off its default.
_IN_LISTS = ("request_id", "offset", "token_ids")
_detail = Converter(Update, pb.UpdateDetail, elsewhere=_IN_LISTS)


class UnreadableUpdate(Update):
    """Fails the request of an update that could not be decoded. The scheduler may still run it."""


def chunks(data: bytes) -> Iterator[pb.Chunk]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield pb.Chunk(data=data[start : start + CHUNK_BYTES])


def has_unknown_fields(plan: pb.Plan) -> bool:
    """Whether a scheduler of a later release asks for something that this one would ignore."""
    return any(len(UnknownFieldSet(message)) for message in (plan, *plan.new_requests))


def encode_submission(replica_id: str, requests: Sequence[Request]) -> pb.Submission:
    """Pack the choices of one prompt. The prompt travels once."""
    choices, features = list(map(_choice.encode, requests)), needed_features(requests)
    return _submission.encode(
        requests[0], replica_id=replica_id, choices=choices, features=features
    )


def decode_submission(message: pb.Submission) -> list[Request]:
    shared = _submission.read(message)
    return [_choice.decode(choice, **shared) for choice in message.choices]


def encode_updates(updates: Sequence[Update]) -> pb.Updates:
    return pb.Updates(
        request_ids=[update.request_id for update in updates],
        offsets=[update.offset for update in updates],
        counts=[len(update.token_ids) for update in updates],
        token_ids=[token for update in updates for token in update.token_ids],
        details={index: _detail.encode(updates[index]) for index in _detail.find_set(updates)},
    )


def decode_updates(message: pb.Updates) -> list[Update]:
    """One that cannot be decoded comes out as an `UnreadableUpdate`, and harms no other."""
    updates, tokens, start = [], message.token_ids[:], 0
    heads = zip(message.request_ids[:], message.offsets[:], message.counts[:], strict=True)
    for request_id, offset, count in heads:
        updates.append(Update(request_id, offset, tokens[start : start + count]))
        start += count
    for index, detail in message.details.items():
        updates[index] = _with_details(updates[index], detail)
    return updates


def _with_details(update: Update, detail: pb.UpdateDetail) -> Update:
    try:
        return Update(update.request_id, update.offset, update.token_ids, **_detail.read(detail))
    except ValueError as error:
        reason = f"its scheduler sent an update that this router cannot read: {error}"
        return UnreadableUpdate(update.request_id, update.offset, end=End.FAILED, error=reason)
