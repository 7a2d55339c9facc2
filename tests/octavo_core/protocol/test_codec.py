from dataclasses import asdict, fields, replace

import numpy as np
import pytest

from octavo_core.pb import internal_pb2 as pb
from octavo_core.protocol import codec
from octavo_core.protocol.kv_transfer import KVQuery, KVReport
from octavo_core.protocol.plan import MatcherTask, NewRequest, Plan, StepResult
from octavo_core.protocol.replica import Load, ModelSpec, ReplicaSpec
from octavo_core.protocol.request import BadWord, End, Logprobs, Request, Sampling, Update
from octavo_core.protocol.step_stats import Record
from octavo_core.protocol.updates import UpdateBatch
from tests.support.examples import example


def ints(*values):
    return np.array(values, np.int32)


SAMPLING = Sampling(
    max_tokens=9,
    min_tokens=2,
    temperature=0.7,
    top_p=0.9,
    top_k=5,
    min_p=0.1,
    seed=-(2**63),
    choice=3,
    stop_ids=frozenset({4, 2}),
    presence_penalty=-1.0,
    frequency_penalty=0.5,
    repetition_penalty=1.1,
    logit_bias={7: -100.0},
    allowed_token_ids=frozenset({1, 8}),
    bad_words=(BadWord((3,)), BadWord((5, 6))),
    logprob_token_ids=(8, 1),
    logprobs=0,
    grammar="start: /a/",
)
TOP_TWO = Logprobs(np.float32([-np.inf]), ints([5, 6]), np.float32([[-0.5, -1.5]]))
TOP_NONE = Logprobs(np.float32([-1, -2]), ints([], []), np.float32([[], []]))
MODEL = ModelSpec(
    name="n",
    identity="i",
    vocab_size=9,
    max_model_len=8,
    block_size=4,
    eos_ids=(1, 2),
    sampling_defaults={"top_k": 3.0},
    tokenizer_digest="d",
    aliases=("a",),
    template_kwargs="{}",
)
REPLICA = ReplicaSpec(
    id="r", model=MODEL, num_blocks=7, max_num_seqs=6, max_num_batched_tokens=5, spec_tokens=2
)
LOAD = Load(replica_id="r", running=1, waiting=2, prefill_tokens=2**40, free_blocks=3)
PLAN = Plan(
    number=2**40,
    new_requests=[
        NewRequest(row=1, token_ids=ints(1, 2, 3), prompt_len=2, computed=1, sampling=SAMPLING)
    ],
    released_rows=ints(1, 1),
    block_groups=ints(1, 1),
    block_columns=ints(1, 1),
    block_rows=ints(1, 1),
    block_ids=ints(0, 2**31 - 1),
    rows=ints(1),
    counts=ints(2),
    drafts=ints(0),
    matcher_tasks=(MatcherTask(matcher=2**40, tenant="t", grammar="g", token_ids=ints(4)),),
    released_matchers=(3,),
)
RESULT = StepResult(
    number=4,
    counts=ints(1, 2, 0),
    token_ids=ints(5, 6, 7),
    drafted=ints(0, 3, 0),
    logprobs={0: TOP_TWO},
    prompt_logprobs={2: TOP_NONE},
    errors={1: "why"},
    deferred=(2,),
    ready_matchers=(2**40,),
    device_seconds=0.25,
)


def over_the_wire(message):
    return type(message).FromString(message.SerializeToString())


def assert_survives_the_wire(name, value):
    message = over_the_wire(getattr(codec, f"encode_{name}")(value))
    np.testing.assert_equal(asdict(getattr(codec, f"decode_{name}")(message)), asdict(value))


@pytest.mark.parametrize(
    ("name", "value"), [("replica", REPLICA), ("load", LOAD), ("plan", PLAN), ("result", RESULT)]
)
def test_a_value_survives_the_wire(name, value):
    assert_survives_the_wire(name, value)


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("replica", ReplicaSpec),
        ("load", Load),
        ("plan", Plan),
        ("result", StepResult),
        ("record", Record),
        ("kv_query", KVQuery),
        ("kv_report", KVReport),
    ],
)
def test_every_field_survives_the_wire(name, cls):
    assert_survives_the_wire(name, example(cls))


def test_every_field_of_a_request_survives_the_wire():
    first = example(Request)
    choices = [first, replace(first, id=0, output=[], sampling=Sampling(max_tokens=1))]
    decoded = codec.decode_submission(over_the_wire(codec.encode_submission("r", choices)))
    np.testing.assert_equal(list(map(asdict, decoded)), list(map(asdict, choices)))


@pytest.mark.parametrize("name", [field.name for field in fields(Update)])
def test_each_field_of_an_update_survives_when_it_is_the_only_one_set(name):
    update = replace(Update(1, 0, [7]), **{name: getattr(example(Update), name)})
    [decoded] = codec.decode_updates(over_the_wire(codec.encode_updates(UpdateBatch.of([update]))))
    np.testing.assert_equal(asdict(decoded), asdict(update))


def test_a_field_that_the_sender_does_not_know_takes_its_default_and_zero_stays_zero():
    message = codec.encode_plan(PLAN)
    message.new_requests[0].sampling.ClearField("repetition_penalty")
    message.new_requests[0].sampling.top_p = 0.0
    sampling = codec.decode_plan(over_the_wire(message)).new_requests[0].sampling
    assert sampling == replace(SAMPLING, repetition_penalty=1.0, top_p=0.0)


@pytest.mark.parametrize(
    "damage", [{"end": "paused"}, {"logprobs": {"chosen": b"odd"}}, {"logprobs": {"top": b"four"}}]
)
def test_an_update_that_cannot_be_read_fails_its_request_alone(damage):
    updates = [Update(1, 0, [7]), Update(2, 3, [8]), Update(3, 0, [9], end=End.STOP)]
    message = codec.encode_updates(UpdateBatch.of(updates))
    message.details[1].MergeFrom(pb.UpdateDetail(**damage))
    before, broken, after = codec.decode_updates(over_the_wire(message))
    assert [before, after] == [updates[0], updates[2]]
    assert (broken.request_id, broken.end, broken.token_ids) == (2, End.FAILED, ())
    assert "cannot read" in broken.error


def test_a_field_of_a_later_release_is_noticed_in_a_plan_and_in_its_new_requests():
    field_100 = b"\xa0\x06\x01"
    plans = [codec.encode_plan(PLAN) for _ in range(3)]
    plans[1].MergeFromString(field_100)
    plans[2].new_requests[0].MergeFromString(field_100)
    assert [codec.has_unknown_fields(over_the_wire(plan)) for plan in plans] == [False, True, True]


@pytest.mark.parametrize(
    "part",
    [
        lambda changes: changes,
        lambda changes: changes.evicted,
        lambda changes: changes.cached,
        lambda changes: changes.loads[0],
        lambda changes: changes.loads[0].entries,
    ],
)
def test_a_field_of_a_later_release_is_noticed_in_the_kv_changes_of_a_plan(part):
    plan = codec.encode_plan(example(Plan))
    assert not codec.has_unknown_fields(over_the_wire(plan))
    part(plan.kv_changes[0]).MergeFromString(b"\xa0\x06\x01")
    assert codec.has_unknown_fields(over_the_wire(plan))


def test_decoded_arrays_are_writable_and_native_as_torch_needs():
    rows = codec.decode_plan(over_the_wire(codec.encode_plan(PLAN))).rows
    assert rows.flags.writeable and rows.dtype == np.int32


def test_updates_survive_the_wire():
    updates = [
        Update(2**48 - 1, 0, [], cached_tokens=0),
        Update(1, 5, [7]),
        Update(2, 0, [8], logprobs=TOP_TWO, prompt_logprobs=TOP_NONE),
        Update(3, 1, [], preempted=True),
        Update(4, 2, [9, 10], drafted=3, end=End.STOP),
        Update(5, 0, [], end=End.FAILED, error="why"),
    ]
    decoded = codec.decode_updates(over_the_wire(codec.encode_updates(UpdateBatch.of(updates))))
    np.testing.assert_equal(list(map(asdict, decoded)), list(map(asdict, updates)))


@pytest.mark.parametrize("column", ["request_ids", "offsets", "counts", "drafted", "token_ids"])
def test_columns_of_unequal_length_are_refused(column):
    message = codec.encode_updates(UpdateBatch.of([Update(1, 0, [7])]))
    message.ClearField(column)
    with pytest.raises(ValueError, match="differ in length"):
        codec.decode_updates(message)


def test_the_choices_of_a_prompt_carry_it_once():
    shared = {"prompt": np.arange(1000, dtype=np.int32), "sampling": SAMPLING, "priority": -1}
    shared |= {"cache_root": b"r" * 16, "prompt_hashes": [b"a" * 16, b"b" * 16], "label": "l"}
    shared |= {"tenant": "t", "weight": 2.5}
    choices = [Request(id=i, output=[i], **shared) for i in range(4)]
    message = over_the_wire(codec.encode_submission("r", choices))
    assert message.ByteSize() < 2 * 4000
    decoded = codec.decode_submission(message)
    np.testing.assert_equal(list(map(asdict, decoded)), list(map(asdict, choices)))
