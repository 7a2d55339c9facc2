"""The internal protocol's messages, to and from the dataclasses that the services work with.

No field is named here but those that give a message its structure. To add one, declare it in the
dataclass and in protos/internal.proto; with only one of the two, this module fails to import.
"""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from itertools import accumulate

from google.protobuf.unknown_fields import UnknownFieldSet

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol.adapters import AdapterChange, AdapterRead, AdapterReply, ReplicaAdapters
from octavo_core.protocol.converter import Converter
from octavo_core.protocol.features import needed_features
from octavo_core.protocol.images import ImageFile, ImageReply
from octavo_core.protocol.kv_transfer import KVQuery, KVReport
from octavo_core.protocol.plan import AdapterLoad, Plan, StepResult
from octavo_core.protocol.replica import Load, ReplicaSpec
from octavo_core.protocol.request import End, Request, Update
from octavo_core.protocol.step_stats import Record
from octavo_core.protocol.updates import UpdateBatch

CHUNK_BYTES = 1 << 20

_replica = Converter(ReplicaSpec, pb.Replica)
_load = Converter(Load, pb.Load)
_plan = Converter(Plan, pb.Plan)
_result = Converter(StepResult, pb.StepResult)
_record = Converter(Record, pb.Record)
_adapters = Converter(ReplicaAdapters, pb.ReplicaAdapters)
_adapter_load = Converter(AdapterLoad, pb.AdapterLoad)
_adapter_read = Converter(AdapterRead, pb.AdapterRead)
_adapter_change = Converter(AdapterChange, pb.AdapterChange)
_adapter_reply = Converter(AdapterReply, pb.AdapterReply)
_kv_query = Converter(KVQuery, pb.KVQuery)
_kv_report = Converter(KVReport, pb.KVReport)
_image_file = Converter(ImageFile, pb.ImageFile)
_image_reply = Converter(ImageReply, pb.ImageReply)

encode_replica, decode_replica = _replica.encode, _replica.decode
encode_load, decode_load = _load.encode, _load.decode
encode_plan, decode_plan = _plan.encode, _plan.decode
encode_result, decode_result = _result.encode, _result.decode
encode_record, decode_record = _record.encode, _record.decode
encode_adapters, decode_adapters = _adapters.encode, _adapters.decode
encode_adapter_load, decode_adapter_load = _adapter_load.encode, _adapter_load.decode
encode_adapter_read = _adapter_read.encode
encode_adapter_change, decode_adapter_change = _adapter_change.encode, _adapter_change.decode
encode_adapter_reply, decode_adapter_reply = _adapter_reply.encode, _adapter_reply.decode
encode_kv_query, decode_kv_query = _kv_query.encode, _kv_query.decode
encode_kv_report, decode_kv_report = _kv_report.encode, _kv_report.decode
decode_image_file = _image_file.decode
encode_image_reply, decode_image_reply = _image_reply.encode, _image_reply.decode

# A field of `Request` travels in each Choice or, if the choices share it, once in the Submission.
_PER_CHOICE = set(pb.Choice.DESCRIPTOR.fields_by_name)
_choice = Converter(Request, pb.Choice, elsewhere={f.name for f in fields(Request)} - _PER_CHOICE)
_ENVELOPE = ("replica_id", "choices", "features", "requeued")
_submission = Converter(Request, pb.Submission, elsewhere=_PER_CHOICE, envelope=_ENVELOPE)

# These fields of `Update` travel in columns, and the rest only if one is off its default.
_IN_COLUMNS = ("request_id", "offset", "token_ids", "drafted")
_detail = Converter(Update, pb.UpdateDetail, elsewhere=_IN_COLUMNS)
_updates = Converter(UpdateBatch, pb.Updates, elsewhere=["details"], envelope=["details"])


class UnreadableUpdate(Update):
    """Fails the request of an update that could not be decoded. The scheduler may still run it."""


def chunks(data: bytes) -> Iterator[pb.Chunk]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield pb.Chunk(data=data[start : start + CHUNK_BYTES])


def has_unknown_fields(plan: pb.Plan) -> bool:
    """Whether a scheduler of a later release asks for something that this one would ignore."""
    copies = *plan.adapter_loads, *plan.restores, *plan.saves
    messages = [plan, *plan.new_requests, *plan.matcher_tasks, *copies]
    for changes in plan.kv_changes:
        messages += changes, changes.evicted, changes.cached
        messages += (each for load in changes.loads for each in (load, load.entries))
    for encoder in plan.encoder_changes:
        messages += encoder, *encoder.added, *encoder.encoded
    messages += (image for request in plan.new_requests for image in request.images)
    return any(len(UnknownFieldSet(message)) for message in messages)


def encode_submission(
    replica_id: str,
    requests: Sequence[Request],
    requeued: bool = False,
    into: pb.FromRouter | None = None,
) -> pb.Submission:
    """Pack the choices of one prompt. The prompt travels once.

    It is built `into` the message that carries it, since to append it would copy its images twice.
    """
    choices, features = list(map(_choice.encode, requests)), needed_features(requests)
    build = pb.Submission if into is None else into.submissions.add
    shared = _submission.write(requests[0])
    return build(
        **shared, replica_id=replica_id, choices=choices, features=features, requeued=requeued
    )


def decode_submission(message: pb.Submission) -> list[Request]:
    shared = _submission.read(message)
    return [_choice.decode(choice, **shared) for choice in message.choices]


def encode_updates(batch: UpdateBatch) -> pb.Updates:
    details = {entry: _detail.encode(update) for entry, update in batch.details.items()}
    return _updates.encode(batch, details=details or None)


def decode_updates(message: pb.Updates) -> UpdateBatch:
    """One that cannot be decoded comes out as an `UnreadableUpdate`, and harms no other."""
    batch = _updates.decode(message)
    counts = batch.counts.tolist()
    lengths = len(batch.request_ids), len(batch.offsets), len(batch.drafted), len(batch.token_ids)
    if lengths != (len(counts), len(counts), len(counts), sum(counts)):
        raise ValueError("the columns of a message of updates differ in length")
    if details := message.details:
        starts = list(accumulate(counts, initial=0))
        batch.details = {e: _with_details(batch, e, starts[e], details[e]) for e in details}
    return batch


def _with_details(batch: UpdateBatch, entry: int, start: int, detail: pb.UpdateDetail) -> Update:
    request_id, offset = batch.request_ids.item(entry), batch.offsets.item(entry)
    try:
        return _detail.decode(
            detail,
            request_id=request_id,
            offset=offset,
            token_ids=batch.token_ids[start : start + batch.counts.item(entry)].tolist(),
            drafted=batch.drafted.item(entry),
        )
    except ValueError as error:
        reason = f"its scheduler sent an update that this router cannot read: {error}"
        return UnreadableUpdate(request_id, offset, end=End.FAILED, error=reason)
