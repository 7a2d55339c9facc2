from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from octavo.results import join_choice
from octavo_core.api.call import Chat, Usage
from octavo_core.errors import InvalidRequest, RequestFailed
from octavo_core.frontend.output_processor import OutputProcessor
from octavo_core.frontend.phases import PhaseLog
from octavo_core.protocol.request import End, Logprobs, Update
from tests.support.chat_families import FAMILIES
from tests.support.fake_engine import EOS
from tests.support.openai_api import CLOCK_TOOL
from tests.support.texts import MODEL_SPEC, prepared, smollm, smollm_with

ID = 7


def start(*arguments, **options):
    choice = OutputProcessor(prepared(*arguments, **options), 0, now=0.0)
    choice.attempt(ID, "first", "prefix", now=0.0)
    return choice


def ids(*texts):
    return [token for text in texts for token in smollm().encode(text)]


def logprobs_for(tokens):
    chosen = -np.arange(1, len(tokens) + 1, dtype=np.float32)
    return Logprobs(chosen, np.array(tokens, np.int32)[:, None], chosen[:, None])


def one_by_one(choice, tokens):
    deltas = []
    for offset, token in enumerate(tokens):
        choice.feed(Update(ID, offset, [token]), 1.0)
        deltas += [choice.take()] if choice.ready else []
    return deltas


def at_once(choice, tokens, **more):
    choice.feed(Update(ID, 0, tokens, **more), 1.0)
    return choice.take()


def test_no_part_of_a_stop_string_spread_over_tokens_is_streamed():
    deltas = one_by_one(start(stop="the end"), ids("So", " the", " ending", " goes"))
    assert [delta.text for delta in deltas] == ["So", " ", ""]
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == ("stop", "the end")


@pytest.mark.parametrize(("last", "reason"), [([EOS], "stop"), ([], "length")])
def test_near_miss_is_flushed_at_the_end(last, reason):
    tokens = ids("So", " the") + last
    deltas = one_by_one(start(stop="the end", max_tokens=len(tokens)), tokens)
    assert "".join(delta.text for delta in deltas) == "So the"
    assert (deltas[-1].finish_reason, deltas[-1].stop_reason) == (reason, None)


def test_output_that_ends_in_mid_character_ends_in_a_replacement_character():
    tokens = ids("a", "𓀀")[:-1]
    deltas = one_by_one(start(max_tokens=len(tokens)), tokens)
    assert [delta.text for delta in deltas] == ["a", *[""] * (len(tokens) - 2), "\ufffd"]


@pytest.mark.parametrize("by_id", [False, True])
def test_everything_ends_at_a_stop_in_the_middle_of_a_step(by_id):
    tokens = ids("a", " b", " stop", " c", " d")
    options = {"stop_token_ids": [tokens[2]]} if by_id else {"stop": " stop"}
    delta = at_once(start(logprobs=1, **options), tokens, logprobs=logprobs_for(tokens))
    assert (delta.text, delta.token_ids) == ("a b", tokens[:3])
    assert [(each.text, each.logprob) for each in delta.logprobs] == [
        ("a", -1),
        (" b", -2),
        (" stop", -3),
    ]
    assert delta.usage.completion_tokens == 3
    assert delta.stop_reason == (tokens[2] if by_id else " stop")


@pytest.mark.parametrize("options", [{"stop": " stop"}, {"stop_token_ids": ids(" stop")}])
def test_stop_can_be_kept_in_the_text(options):
    choice = start(include_stop_str_in_output=True, **options)
    assert at_once(choice, ids("a", " stop", " c")).text == "a stop"


def test_stop_strings_count_only_after_min_tokens():
    delta = at_once(start(stop=".", min_tokens=2), ids("a", ".", " b", ".", " c"))
    assert (delta.text, delta.usage.completion_tokens) == ("a. b", 4)


@pytest.mark.parametrize("eos", [0, 1, EOS])
def test_any_eos_of_the_model_or_its_tokenizer_ends_the_text(eos):
    model_spec = replace(MODEL_SPEC, eos_ids=(0, 1))
    assert at_once(start(model_spec=model_spec), [*ids("a"), eos, *ids("b")]).token_ids == [
        *ids("a"),
        eos,
    ]


def test_ignore_eos_ignores_them_all_but_not_the_users_stop_ids():
    choice = start(
        model_spec=replace(MODEL_SPEC, eos_ids=(0, 1)), ignore_eos=True, stop_token_ids=[1]
    )
    assert at_once(choice, [0, EOS, *ids("a"), 1, 0]).token_ids == [0, EOS, *ids("a"), 1]


def test_special_tokens_are_skipped_unless_asked_for():
    tokens = ids("a<reponame><filename>b")
    assert at_once(start(), tokens).text == "ab"
    assert at_once(start(skip_special_tokens=False), tokens).text == "a<reponame><filename>b"


def test_tool_markers_are_written_out_even_if_special_when_tools_are_offered():
    tokenizer = smollm_with(template=FAMILIES["mistral"][0], special=["[TOOL_CALLS]"])
    options = {"tokenizer": tokenizer, "model_spec": replace(MODEL_SPEC, vocab_size=50_000)}
    ask = [{"role": "user", "content": "hi"}]
    tokens = tokenizer.encode("a<reponame>[TOOL_CALLS]b")
    assert at_once(start(Chat(ask), **options), tokens).text == "ab"
    assert at_once(start(Chat(ask, [CLOCK_TOOL]), **options), tokens).text == "a[TOOL_CALLS]b"


def test_think_tags_are_written_out_even_if_special():
    tokenizer = smollm_with(special=["<think>", "</think>"])
    tokens = tokenizer.encode("<think>hm</think>yes")
    assert at_once(start(tokenizer=tokenizer), tokens).text == "<think>hm</think>yes"


def test_model_without_a_tokenizer_streams_ids():
    delta = at_once(start([5], tokenizer=None, max_tokens=2), [8, 9], logprobs=logprobs_for([8, 9]))
    assert (delta.text, delta.token_ids, delta.finish_reason) == ("", [8, 9], "length")
    assert [each.token_id for each in delta.logprobs] == [8, 9]


@given(st.data(), st.lists(st.sampled_from(ids("ab c𓀀é.\n", "b", " ")), min_size=1, max_size=24))
def test_steps_repeats_and_the_readers_pace_change_nothing(data, tokens):
    stops = data.draw(st.lists(st.text("ab c.é", min_size=2, max_size=3), max_size=2))
    options = {"stop": stops, "max_tokens": len(tokens), "logprobs": 1}
    choice, deltas, everything = start(**options), [], logprobs_for(tokens)
    while not choice.finished:
        sent = len(choice.output)
        span = slice(data.draw(st.integers(0, sent)), sent + data.draw(st.integers(1, 4)))
        part = Logprobs(everything.chosen[span], everything.top_ids[span], everything.top[span])
        choice.feed(Update(ID, span.start, tokens[span], part), 1.0)
        if choice.finished or data.draw(st.booleans()):
            deltas.append(choice.take())

    # The reference decodes every prefix anew and searches it.
    def stopped(count):
        text = smollm().decode(tokens[:count])
        ends = [(text.index(stop) + len(stop), -len(stop)) for stop in stops if stop in text]
        return text[: sum(min(ends))] if ends else None

    count = next((n for n in range(len(tokens)) if stopped(n) is not None), len(tokens))
    text = smollm().decode(tokens) if stopped(count) is None else stopped(count)
    assert "".join(delta.text for delta in deltas) == text
    assert [token for delta in deltas for token in delta.token_ids] == tokens[:count]
    assert [e.logprob for delta in deltas for e in delta.logprobs] == [*everything.chosen[:count]]
    assert [bool(delta.usage) for delta in deltas] == [False] * (len(deltas) - 1) + [True]
    assert choice.take() is None


@given(st.data(), st.lists(st.sampled_from([*ids("ab c𓀀é"), EOS]), min_size=1, max_size=24))
def test_short_way_gives_what_feeding_each_token_does(data, tokens):
    options = {
        "max_tokens": data.draw(st.integers(1, len(tokens))),
        "seed": 1,
        "ignore_eos": data.draw(st.booleans()),
        "stop": data.draw(st.sampled_from([[], ["b c"]])),
    }
    choice, deltas = start(**options), []
    while not choice.finished:
        offset = len(choice.output)
        step = tokens[offset : offset + data.draw(st.integers(1, 5))]
        if not choice.append(offset, step):
            choice.feed(Update(ID, offset, step), 1.0)
        if choice.finished or data.draw(st.booleans()):
            deltas.append(choice.take())
    assert join_choice(0, deltas) == join_choice(0, one_by_one(start(**options), tokens))


def test_short_way_takes_only_the_next_tokens_of_a_running_choice():
    choice = start(max_tokens=9)
    assert not choice.append(0, [5])  # the first one ends the prefill
    choice.feed(Update(ID, 0, [5]), 1.0)
    assert [choice.append(offset, [6, 7]) for offset in (0, 2, 1)] == [False, False, True]
    assert choice.output == [5, 6, 7]


def test_resumed_request_keeps_its_seed_and_output_and_drops_late_updates():
    choice, tokens = OutputProcessor(prepared(prompt_logprobs=1, stop="zz"), 0, 0.0), ids("𓀀")
    first = choice.attempt(ID, "first", "prefix", 0.0)
    assert at_once(choice, tokens[:1]).text == ""
    second = choice.attempt(ID + 1, "second", "load", 2.0)
    assert (second.id, list(second.output)) == (ID + 1, tokens[:1])
    assert second.sampling == replace(first.sampling, prompt_logprobs=None)
    choice.feed(Update(ID, 1, ids("late")), 3.0)
    choice.feed(Update(ID + 1, 2, ids("after a gap")), 3.0)
    assert not choice.ready
    choice.feed(Update(ID + 1, 1, tokens[1:]), 3.0)
    assert choice.take().text == "𓀀"


def test_prompt_logprobs_come_once_on_the_first_delta():
    choice, prompt = start("one two three", prompt_logprobs=1), ids("one two three")
    first = at_once(choice, ids("a"), prompt_logprobs=logprobs_for(prompt[1:]))
    assert [(e.text, e.top[0].text) for e in first.prompt_logprobs] == [
        (" two", " two"),
        (" three", " three"),
    ]
    choice.feed(Update(ID, 1, ids("b"), prompt_logprobs=logprobs_for(prompt[1:])), 2.0)
    assert not choice.take().prompt_logprobs


def test_receipt_accounts_for_every_second_and_every_move():
    choice = OutputProcessor(prepared([5] * 10, seed=11, max_tokens=6), 0, now=100.0)
    choice.attempt(1, "full", "prefix", 100.0)
    choice.feed(Update(1, 0, end=End.REFUSED), 100.5)
    choice.attempt(2, "first", "prefix", 100.5)
    choice.feed(Update(2, 0, cached_tokens=4), 101.0)
    choice.feed(Update(2, 0, [9]), 103.0)
    choice.feed(Update(2, 1, [9, 9, 9], drafted=4), 107.0)
    choice.feed(Update(2, 4, preempted=True), 115.0)
    choice.feed(Update(2, 4, end=End.LOST), 131.0)
    choice.attempt(3, "second", "load", 131.0)
    choice.feed(Update(3, 4, cached_tokens=12), 163.0)
    choice.feed(Update(3, 4, [9]), 227.0)
    choice.feed(Update(3, 5, [9], end=End.LENGTH), 355.0)
    delta = choice.take()
    got = delta.receipt
    assert delta.usage == Usage(prompt_tokens=10, completion_tokens=6, cached_tokens=4)
    assert (got.seed, got.replica, got.route_reason) == (11, "second", "load")
    assert (got.queue_seconds, got.prefill_seconds, got.decode_seconds) == (49, 66, 140)
    assert (got.preemptions, got.migrations) == (1, 1)
    assert (got.drafted_tokens, got.accepted_tokens) == (4, 2)


def found(cached, restored=0, transferred=0):
    return {"cached_tokens": cached, "restored_tokens": restored, "transferred_tokens": transferred}


@pytest.mark.parametrize(
    ("first", "interruption", "second", "told"),
    [
        (found(64, 32, 16), None, found(112, 112), (64, 32, 16)),
        (found(0), None, found(112, 0, 112), (0, 0, 0)),
        (found(64, 64), End.LOST, found(16, 16), (64, 64, 0)),
        (found(64, 64), End.MOVED, found(112, 0, 112), (100, 0, 100)),
        (found(64, 64), End.MOVED, found(112, 32, 80), (100, 20, 80)),
        (found(64, 64), End.MOVED, found(32, 0, 32), (64, 0, 32)),
    ],
    ids=["preempted", "pulled again", "lost", "moved", "moved to a tier", "moved in part"],
)
def test_loaded_tokens_are_the_first_admissions_unless_kv_followed_a_move(
    first, interruption, second, told
):
    choice = start([5] * 100, max_tokens=21)
    choice.feed(Update(ID, 0, [9] * 20, **first), 1.0)
    choice.feed(Update(ID, 20, preempted=not interruption, end=interruption), 2.0)
    if interruption:
        choice.attempt(ID, "second", "load", 3.0)
    choice.feed(Update(ID, 20, [9], **second), 4.0)
    delta = choice.take()
    got = delta.receipt
    assert (delta.usage.cached_tokens, got.restored_tokens, got.transferred_tokens) == told
    prefills = [each for each in choice.log.phases(5.0) if each.name == "prefill"]
    assert [found(p.cached_tokens, p.restored_tokens, p.transferred_tokens) for p in prefills] == [
        first,
        second,
    ]


def test_time_without_a_replica_is_queue_time_and_the_log_starts_at_the_arrival():
    choice = OutputProcessor(prepared([5] * 10, max_tokens=2), 0, now=100.0)
    choice.log = PhaseLog(arrived=97.0, now=100.0)
    choice.attempt(1, "first", "load", 101.0)
    choice.feed(Update(1, 0, cached_tokens=0), 103.0)
    choice.feed(Update(1, 0, [9]), 107.0)
    choice.feed(Update(1, 1, end=End.LOST), 115.0)
    choice.attempt(2, "second", "only", 131.0)
    choice.feed(Update(2, 1, [9], cached_tokens=0, end=End.LENGTH), 163.0)
    got = choice.take().receipt
    phases = got.prepare_seconds, got.queue_seconds, got.prefill_seconds, got.decode_seconds
    assert phases == (3, 1 + 2 + 16 + 32, 4, 8)
    assert got.system_fingerprint == MODEL_SPEC.identity


def test_failure_is_raised_after_the_text_before_it():
    choice = start()
    choice.feed(Update(ID, 0, ids("so far")), 1.0)
    choice.feed(Update(ID, 2, end=End.FAILED, error="the grammar broke"), 2.0)
    assert choice.finished
    assert choice.take().text == "so far"
    with pytest.raises(RequestFailed, match="the grammar broke"):
        choice.take()


def test_grammar_that_fails_in_mid_reply_is_the_callers_fault():
    choice = start()
    choice.feed(Update(ID, 0, end=End.FAILED, error="the grammar failed: Too many items"), 1.0)
    with pytest.raises(InvalidRequest, match="Too many items"):
        choice.take()


def test_exception_in_the_detokeniser_fails_that_choice_alone():
    both = prepared(n=2, max_tokens=1)
    broken, sound = OutputProcessor(both, 0, 0.0), OutputProcessor(both, 1, 0.0)
    broken.feed(Update(0, 0, [-(10**9)]), 1.0)  # no such token
    sound.feed(Update(1, 0, ids("fine")), 1.0)
    assert broken.finished
    with pytest.raises(RequestFailed, match="IndexError"):
        broken.take()
    assert sound.take().text == "fine"


def test_exception_in_a_batch_of_the_detokeniser_sends_no_token_without_its_text():
    choice = start()
    assert at_once(choice, ids("fine")).text == "fine"
    assert choice.append(1, [5, -(10**9)])
    with pytest.raises(RequestFailed, match="IndexError"):
        choice.take()
    assert choice.finished and choice.output == ids("fine")
