from dataclasses import replace

import numpy as np
import pytest
import torch
from llguidance import LLMatcher

from gpu_worker.kv_connector.entries import pack
from gpu_worker.runner.async_output import NOTHING_TO_CHOOSE
from gpu_worker.runner.dummy_plan import dummy_plan
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.protocol.kv_transfer import NO_ENTRIES, KVChanges
from octavo_core.protocol.request import End, Sampling
from tests.support.checkpoints import greedy
from tests.support.driving import (
    SCENARIOS,
    Driver,
    assert_same_answers,
    each_alone,
    load,
    mixed_requests,
    poison,
    random_prompts,
)
from tests.support.kv_ranks import chain

GREEDY = Sampling(max_tokens=12)


@pytest.fixture(scope="module")
def alone(tiny_runner):
    return each_alone(tiny_runner, *mixed_requests())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_request_gets_the_answer_it_would_get_alone(tiny_runner, alone, scenario):
    poison(tiny_runner.model_forward)
    answers = Driver(tiny_runner, **SCENARIOS[scenario]).generate(*mixed_requests())
    assert_same_answers(answers, alone)
    assert any(answer.preemptions for answer in answers) == (scenario == "tight pool")


def test_a_cache_hit_changes_no_answer(tiny_runner, alone):
    driver = Driver(tiny_runner)
    driver.generate(*mixed_requests())
    answers = driver.generate(*mixed_requests())
    assert_same_answers(answers, alone)
    assert answers[4].cached_tokens == 36


def test_a_request_resumed_elsewhere_goes_on_as_it_would_have(tiny_runner, alone):
    driver = Driver(tiny_runner)
    answers = [
        driver.submit(prompt, sampling, output=whole.token_ids[: len(whole.token_ids) // 2])
        for prompt, sampling, whole in zip(*mixed_requests(), alone, strict=True)
    ]
    driver.finish()
    assert [answer.token_ids for answer in answers] == [whole.token_ids for whole in alone]


def test_a_row_is_reused_while_plans_for_its_aborted_request_are_in_flight(
    tiny_runner, tiny_reference
):
    first, second = random_prompts([9, 6])
    driver = Driver(tiny_runner, window=3, max_num_seqs=1)
    driver.submit(first, Sampling(max_tokens=50, logit_bias={3: 50.0}, logprobs=2))
    driver.step()
    driver.planner.abort(0)
    [answer] = driver.generate([second], GREEDY)
    assert answer.token_ids == greedy(tiny_reference, second, 12)
    assert not answer.logprob_parts


def test_a_request_that_fills_the_context_and_the_pool_exactly_is_served(
    tiny_folder, tiny_reference
):
    runner = load(tiny_folder, num_gpu_blocks_override=5)
    assert runner.spec.model.max_model_len == 21
    [prompt] = random_prompts([9])
    assert Driver(runner, window=3).tokens([prompt], GREEDY) == [greedy(tiny_reference, prompt, 12)]


def test_nan_logits_fail_that_request_alone(tiny_runner, tiny_reference):
    doomed, healthy = random_prompts([8, 8])
    driver = Driver(tiny_runner, window=3)
    answers = [driver.submit(prompt, GREEDY) for prompt in (doomed, healthy)]
    driver.step()
    first_block = tiny_runner.request_table.block_tables[0, 0, 0]
    with torch.inference_mode():
        tiny_runner.model_forward.pool.caches[0].values[first_block] = torch.nan
    driver.finish()
    assert (answers[0].end, answers[0].error) == (End.FAILED, NOTHING_TO_CHOOSE)
    assert answers[0].token_ids == greedy(tiny_reference, doomed, 3)
    assert answers[1].token_ids == greedy(tiny_reference, healthy, 12)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_request_with_every_token_forbidden_fails_alone(tiny_runner, tiny_reference, temperature):
    prompts = random_prompts([5, 7])
    nothing = Sampling(
        max_tokens=4, min_tokens=2, stop_ids=frozenset(range(131)), temperature=temperature
    )
    failed, healthy = Driver(tiny_runner).generate(prompts, [nothing, GREEDY])
    assert (failed.end, failed.token_ids) == (End.FAILED, [])
    assert healthy.token_ids == greedy(tiny_reference, prompts[1], 12)


def test_steps_report_their_time(tiny_runner):
    driver = Driver(tiny_runner)
    driver.generate(random_prompts([5]), GREEDY)
    times = np.array([(r.device_seconds, r.idle_seconds, r.draft_seconds) for r in driver.results])
    assert (times[:, :2] > 0).all()
    assert (times[:, 2] == 0).all()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"max_num_batched_tokens": 1, "spec_method": "ngram"},
        {"max_model_len": 2, "spec_method": "ngram"},
        {"max_model_len": 20, "max_num_batched_tokens": 100, "num_gpu_blocks_override": 5},
    ],
)
def test_warm_up_fits_any_limits_and_leaves_no_trace(tiny_folder, tiny_reference, settings):
    runner = load(tiny_folder, **settings)
    run_dummy_steps(runner)
    assert Driver(runner).tokens([[5]], Sampling(max_tokens=1)) == [greedy(tiny_reference, [5], 1)]


def test_a_plan_may_only_release_rows_and_their_grammars_are_let_go(worded_folder):
    runner = load(worded_folder)
    driver = Driver(runner, window=1)
    grammar = LLMatcher.grammar_from_regex("a+")
    answer = driver.submit([1, 2], Sampling(max_tokens=9, grammar=grammar, logit_bias={3: 1.0}))
    while not answer.token_ids:
        driver.step()
    assert runner._masks._constraints
    driver.planner.abort(0)
    result = runner.launch(driver.planner.plan()).result()
    assert (len(result.counts), len(result.token_ids)) == (0, 0)
    assert not runner._masks.matchers._by_id
    assert not runner._masks._constraints


NO_CHANGES = KVChanges(
    attention_rank=0, dropped=NO_ENTRIES.block_ids, evicted=NO_ENTRIES, cached=NO_ENTRIES
)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"block_ids": np.array([256], np.int32)}, "block id"),
        ({"block_ids": np.array([-1], np.int32)}, "block id"),
        ({"kv_changes": [replace(NO_CHANGES, evicted=pack(chain("a", [256])))]}, "block id"),
        ({"counts": np.array([257], np.int32)}, "passes the context"),
        ({"steps": 65}, "more than 64 steps"),
    ],
)
def test_a_plan_that_would_reach_outside_the_buffers_is_refused(tiny_runner, change, error):
    plan = dummy_plan(tiny_runner.spec, Sampling(max_tokens=1), cached=[0], counts=[2])
    with pytest.raises((ValueError, IndexError), match=error):
        tiny_runner.launch(replace(plan, **change))


def test_a_plan_over_the_budget_is_refused(tiny_runner):
    plan = dummy_plan(tiny_runner.spec, Sampling(max_tokens=1), cached=[0] * 3, counts=[171] * 3)
    with pytest.raises(IndexError, match="more than its budget"):
        tiny_runner.launch(plan)
