"""On a real model, seeded output does not depend on the window or on the steps in a plan."""

from dataclasses import replace

import pytest
from llguidance import LLMatcher

from octavo_core.protocol.request import End, Sampling
from tests.support.driving import (
    Driver,
    assert_same_answers,
    each_alone,
    load,
    mixed_requests,
    poison,
)

PACES = pytest.mark.parametrize(("window", "steps"), [(1, 7), (2, 2), (3, 5), (8, 16)])


@pytest.fixture(scope="module")
def runner(worded_folder):
    return load(worded_folder)


@pytest.fixture(scope="module")
def requests(runner):
    """Every kind of sampling, and a short grammar that ends while the others run on."""
    prompts, samplings = mixed_requests(max_tokens=60)
    grammar = LLMatcher.grammar_from_regex("(ab|c d){3}")
    eos = frozenset(runner.spec.model.eos_ids)
    constrained = Sampling(max_tokens=20, temperature=1.0, seed=6, stop_ids=eos, grammar=grammar)
    samplings[3] = replace(
        samplings[3], stop_ids=frozenset(range(0, runner.spec.model.vocab_size, 23))
    )
    return [[1, 2], *prompts], [constrained, *samplings]


@pytest.fixture(scope="module")
def alone(runner, requests):
    answers = each_alone(runner, *requests)
    assert answers[0].end is End.STOP and {each.end for each in answers} == {End.STOP, End.LENGTH}
    return answers


def longest_plan(driver):
    return max(result.counts.max() for result in driver.results)


@PACES
@pytest.mark.parametrize("num_blocks", [256, 32])
def test_with_stops_grammars_and_preemption(runner, requests, alone, window, steps, num_blocks):
    poison(runner.model_forward)
    driver = Driver(runner, window=window, steps=steps, num_blocks=num_blocks)
    answers = driver.generate(*requests)
    assert_same_answers(answers, alone)
    assert longest_plan(driver) > 1
    assert any(answer.preemptions for answer in answers) == (num_blocks == 32)


@PACES
def test_after_a_failover_to_a_replica_of_another_pace(runner, requests, alone, window, steps):
    lost = Driver(runner, window=window, steps=steps)
    answers = [lost.submit(*each) for each in zip(*requests, strict=True)]
    while not lost.results or longest_plan(lost) == 1:
        lost.step()
    lost.planner.evict_all(end_running=End.LOST)
    lost.finish()
    poison(runner.model_forward)
    other = Driver(runner, steps=3)
    resumed = [
        other.submit(prompt, sampling, answer.token_ids) if answer.end is End.LOST else answer
        for prompt, sampling, answer in zip(*requests, answers, strict=True)
    ]
    other.finish()
    assert any(answer.end is End.LOST for answer in answers)
    assert [each.token_ids for each in resumed] == [each.token_ids for each in alone]
