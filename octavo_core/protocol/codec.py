"""The internal protocol's messages, to and from the dataclasses that the services work with."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol.hashing import HASH_BYTES
from octavo_core.protocol.plan import NewRequest, Plan, StepResult
from octavo_core.protocol.replica import KVGroupSpec, Load, ModelSpec, ReplicaSpec
from octavo_core.protocol.request import End, Floats, Ints, Logprobs, Request, Sampling, Update
from octavo_core.protocol.step_stats import Record, ReplicaRecord, StepSummary

CHUNK_BYTES = 1 << 20


def _like(cls: type, source: object, **changed: Any) -> dict[str, Any]:
    """The fields of dataclass `cls`, read from `source`; both sides use the same names."""
    return {field.name: getattr(source, field.name) for field in fields(cls)} | changed


def _pack(values: Ints) -> bytes:
    return values.astype("<i4", copy=False).tobytes()


def _ints(data: bytes) -> Ints:
    # A copy, since torch refuses to wrap read-only memory.
    return np.frombuffer(data, "<i4").astype(np.int32)


def _floats(data: bytes) -> Floats:
    return np.frombuffer(data, "<f4").astype(np.float32)


def chunks(data: bytes) -> Iterator[pb.Chunk]:
    for start in range(0, len(data), CHUNK_BYTES):
        yield pb.Chunk(data=data[start : start + CHUNK_BYTES])


def encode_replica(replica: ReplicaSpec) -> pb.Replica:
    model = pb.ModelSpec(**_like(ModelSpec, replica.model))
    groups = [pb.KVGroupSpec(window=group.window) for group in replica.kv_groups]
    return pb.Replica(**_like(ReplicaSpec, replica, model=model, kv_groups=groups))


def decode_replica(message: pb.Replica) -> ReplicaSpec:
    card = message.model
    plain = {"eos_ids": tuple(card.eos_ids), "sampling_defaults": dict(card.sampling_defaults)}
    model = ModelSpec(**_like(ModelSpec, card, **plain))
    groups = tuple(KVGroupSpec(window=group.window or None) for group in message.kv_groups)
    return ReplicaSpec(**_like(ReplicaSpec, message, model=model, kv_groups=groups))


def encode_load(load: Load) -> pb.Load:
    return pb.Load(**_like(Load, load))


def decode_load(message: pb.Load) -> Load:
    return Load(**_like(Load, message))


def _encode_sampling(sampling: Sampling) -> pb.Sampling:
    return pb.Sampling(**_like(Sampling, sampling, stop_ids=sorted(sampling.stop_ids)))


def _decode_sampling(message: pb.Sampling) -> Sampling:
    plain = {
        "stop_ids": frozenset(message.stop_ids),
        "logit_bias": dict(message.logit_bias),
        "logprobs": message.logprobs if message.HasField("logprobs") else None,
        "prompt_logprobs": message.prompt_logprobs if message.HasField("prompt_logprobs") else None,
    }
    return Sampling(**_like(Sampling, message, **plain))


def _encode_logprobs(logprobs: Logprobs) -> pb.Logprobs:
    return pb.Logprobs(
        chosen=logprobs.chosen.astype("<f4").tobytes(),
        top_ids=_pack(logprobs.top_ids),
        top=logprobs.top.astype("<f4").tobytes(),
    )


def _decode_logprobs(message: pb.Logprobs) -> Logprobs:
    chosen, top_ids = _floats(message.chosen), _ints(message.top_ids)
    shape = (len(chosen), len(top_ids) // max(1, len(chosen)))
    return Logprobs(chosen, top_ids.reshape(shape), _floats(message.top).reshape(shape))


def encode_plan(plan: Plan) -> pb.Plan:
    return pb.Plan(
        number=plan.number,
        new_requests=[
            pb.NewRequest(
                row=new_request.row,
                token_ids=_pack(new_request.token_ids),
                prompt_len=new_request.prompt_len,
                computed=new_request.computed,
                sampling=_encode_sampling(new_request.sampling),
                label=new_request.label,
            )
            for new_request in plan.new_requests
        ],
        released_rows=_pack(plan.released_rows),
        block_groups=_pack(plan.block_groups),
        block_columns=_pack(plan.block_columns),
        block_rows=_pack(plan.block_rows),
        block_ids=_pack(plan.block_ids),
        rows=_pack(plan.rows),
        counts=_pack(plan.counts),
        drafts=_pack(plan.drafts),
    )


def decode_plan(message: pb.Plan) -> Plan:
    return Plan(
        number=message.number,
        new_requests=[
            NewRequest(
                row=new_request.row,
                token_ids=_ints(new_request.token_ids),
                prompt_len=new_request.prompt_len,
                computed=new_request.computed,
                sampling=_decode_sampling(new_request.sampling),
                label=new_request.label,
            )
            for new_request in message.new_requests
        ],
        released_rows=_ints(message.released_rows),
        block_groups=_ints(message.block_groups),
        block_columns=_ints(message.block_columns),
        block_rows=_ints(message.block_rows),
        block_ids=_ints(message.block_ids),
        rows=_ints(message.rows),
        counts=_ints(message.counts),
        drafts=_ints(message.drafts),
    )


def encode_result(result: StepResult) -> pb.StepResult:
    packed = {
        "counts": _pack(result.counts),
        "token_ids": _pack(result.token_ids),
        "drafted": _pack(result.drafted),
        "logprobs": {i: _encode_logprobs(v) for i, v in result.logprobs.items()},
        "prompt_logprobs": {i: _encode_logprobs(v) for i, v in result.prompt_logprobs.items()},
    }
    return pb.StepResult(**_like(StepResult, result, **packed))


def decode_result(message: pb.StepResult) -> StepResult:
    plain = {
        "counts": _ints(message.counts),
        "token_ids": _ints(message.token_ids),
        "drafted": _ints(message.drafted),
        "logprobs": {i: _decode_logprobs(v) for i, v in message.logprobs.items()},
        "prompt_logprobs": {i: _decode_logprobs(v) for i, v in message.prompt_logprobs.items()},
        "errors": dict(message.errors),
    }
    return StepResult(**_like(StepResult, message, **plain))


def encode_submission(replica_id: str, requests: Sequence[Request]) -> pb.Submission:
    """Pack the choices of one prompt. The prompt travels once."""
    first = requests[0]
    return pb.Submission(
        replica_id=replica_id,
        prompt=_pack(first.prompt),
        cache_root=first.cache_root,
        prompt_hashes=b"".join(first.prompt_hashes),
        priority=first.priority,
        tenant=first.tenant,
        label=first.label,
        choices=[
            pb.Choice(id=each.id, sampling=_encode_sampling(each.sampling), output=each.output)
            for each in requests
        ],
    )


def decode_submission(message: pb.Submission) -> list[Request]:
    prompt, packed = _ints(message.prompt), message.prompt_hashes
    hashes = [packed[i : i + HASH_BYTES] for i in range(0, len(packed), HASH_BYTES)]
    return [
        Request(
            id=choice.id,
            prompt=prompt,
            sampling=_decode_sampling(choice.sampling),
            cache_root=message.cache_root,
            prompt_hashes=hashes,
            output=list(choice.output),
            priority=message.priority,
            tenant=message.tenant,
            label=message.label,
        )
        for choice in message.choices
    ]


def encode_updates(updates: Sequence[Update]) -> pb.Updates:
    return pb.Updates(
        request_ids=[update.request_id for update in updates],
        offsets=[update.offset for update in updates],
        counts=[len(update.token_ids) for update in updates],
        token_ids=[token for update in updates for token in update.token_ids],
        details={i: _encode_detail(u) for i, u in enumerate(updates) if _has_detail(u)},
    )


def _has_detail(update: Update) -> bool:
    extras = update.end or update.drafted or update.logprobs or update.prompt_logprobs
    return bool(extras) or not update.token_ids


def _encode_detail(update: Update) -> pb.UpdateDetail:
    own, prompt = update.logprobs, update.prompt_logprobs
    return pb.UpdateDetail(
        logprobs=_encode_logprobs(own) if own else None,
        prompt_logprobs=_encode_logprobs(prompt) if prompt else None,
        cached_tokens=update.cached_tokens,
        preempted=update.preempted,
        drafted=update.drafted,
        end=update.end.value if update.end else "",
        error=update.error,
    )


def decode_updates(message: pb.Updates) -> list[Update]:
    updates, tokens, start = [], list(message.token_ids), 0
    heads = zip(message.request_ids, message.offsets, message.counts, strict=True)
    for request_id, offset, count in heads:
        updates.append(Update(request_id, offset, tokens[start : start + count]))
        start += count
    for index, detail in message.details.items():
        update = updates[index]
        if detail.HasField("logprobs"):
            update.logprobs = _decode_logprobs(detail.logprobs)
        if detail.HasField("prompt_logprobs"):
            update.prompt_logprobs = _decode_logprobs(detail.prompt_logprobs)
        if detail.HasField("cached_tokens"):
            update.cached_tokens = detail.cached_tokens
        update.preempted, update.drafted = detail.preempted, detail.drafted
        update.end, update.error = End(detail.end) if detail.end else None, detail.error
    return updates


def encode_record(record: Record) -> pb.Record:
    return pb.Record(
        replicas=[
            pb.ReplicaRecord(
                replica=encode_replica(each.spec),
                load=encode_load(each.load),
                cached_blocks=each.cached_blocks,
                age_seconds=each.age_seconds,
                summary=asdict(each.summary),
                steps={name: column.astype("<f8").tobytes() for name, column in each.steps.items()},
            )
            for each in record.replicas
        ],
        plan_window=record.plan_window,
        cpu_share=record.cpu_share,
        redis_unreachable=record.redis_unreachable,
    )


def decode_record(message: pb.Record) -> Record:
    return Record(
        replicas=tuple(
            ReplicaRecord(
                spec=decode_replica(each.replica),
                load=decode_load(each.load),
                cached_blocks=each.cached_blocks,
                age_seconds=each.age_seconds,
                # A scheduler of another version may know other figures.
                summary=StepSummary(
                    **{name: each.summary.get(name, 0) for name in asdict(StepSummary())}
                ),
                steps={name: np.frombuffer(data, "<f8") for name, data in each.steps.items()},
            )
            for each in message.replicas
        ),
        plan_window=message.plan_window,
        cpu_share=message.cpu_share,
        redis_unreachable=message.redis_unreachable,
    )
