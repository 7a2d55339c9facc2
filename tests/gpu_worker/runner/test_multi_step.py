"""A plan of several steps gives what as many single steps give."""

from dataclasses import replace

import numpy as np
import pytest
from llguidance import LLMatcher

from gpu_worker.runner.async_output import NOTHING_TO_CHOOSE
from octavo_core.protocol.plan import MatcherTask, NewRequest, Plan
from octavo_core.protocol.request import Logprobs, Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import load, load_with_graphs, mixed_requests, poison

NONE = np.zeros(0, np.int32)
BLOCKS = 16  # for each row and group


def plan_of(rows, counts, **fields):
    lists = ("released_rows", "block_groups", "block_rows", "block_columns", "block_ids")
    blank = dict.fromkeys(lists, NONE) | {"new_requests": (), "drafts": np.zeros_like(rows)}
    return Plan(number=1, rows=rows, counts=np.array(counts, np.int32), **blank | fields)


def compile_grammar(runner, grammar):
    """Returns its matcher, once that is ready."""
    task = MatcherTask(matcher=1, tenant="", grammar=grammar, token_ids=NONE)
    plan = plan_of(NONE, [], matcher_tasks=[task])
    while not runner.launch(plan).result().ready_matchers:
        plan = plan_of(NONE, [])
    return task.matcher


def admit(runner, prompts, samplings):
    """Computes all but the last token of each prompt, and returns a plan that decodes them all."""
    poison(runner.model_forward)
    rows = np.arange(len(prompts), dtype=np.int32)
    new_requests = [
        NewRequest(
            row=row,
            token_ids=np.array(p, np.int32),
            prompt_len=len(p),
            computed=0,
            sampling=s,
            matcher=compile_grammar(runner, s.grammar) if s.grammar else 0,
        )
        for row, (p, s) in enumerate(zip(prompts, samplings, strict=True))
    ]
    shape = (len(runner.spec.kv_groups), len(rows), BLOCKS)
    groups, owners, columns = np.indices(shape, np.int32).reshape(3, -1)
    longer = np.array([row for row in rows if len(prompts[row]) > 1], np.int32)
    prefill = plan_of(
        longer,
        [len(prompts[row]) - 1 for row in longer],
        new_requests=new_requests,
        block_groups=groups,
        block_rows=owners,
        block_columns=columns,
        block_ids=np.arange(len(owners), dtype=np.int32),
    )
    runner.launch(prefill).result()
    return plan_of(rows, [1] * len(rows))


def decode(runner, requests, lengths):
    """Launches all the plans before it reads one."""
    plan = admit(runner, *requests)
    launched = [runner.launch(replace(plan, steps=steps)) for steps in lengths]
    return [each.result() for each in launched]


def tokens_of(results):
    by_result = [np.split(each.token_ids, each.counts.cumsum()[:-1]) for each in results]
    return [np.concatenate(parts).tolist() for parts in zip(*by_result, strict=True)]


def logprobs_of(results):
    joined = {e: Logprobs.join([each.logprobs[e] for each in results]) for e in results[0].logprobs}
    return {e: (p.chosen.tolist(), p.top_ids.tolist(), p.top.tolist()) for e, p in joined.items()}


@pytest.fixture(scope="module")
def runners(tiny_folder, tiny_runner, tmp_path_factory):
    def other(family):
        return load(write_checkpoint(tmp_path_factory.mktemp(family), family))

    return {
        "native": lambda: tiny_runner,
        "eager": lambda: load(tiny_folder, enforce_eager=True),
        "graphs": lambda: load_with_graphs(tiny_folder, "cpu", max_num_seqs=9),
        "window": lambda: other("mistral"),
        "transformers": lambda: other("gpt_neox"),
    }


@pytest.mark.parametrize("kind", ["native", "eager", "graphs", "window", "transformers"])
def test_tokens_and_logprobs_are_those_of_single_steps(runners, kind):
    runner, requests = runners[kind](), mixed_requests()
    single, several = decode(runner, requests, [1] * 14), decode(runner, requests, [5, 1, 8])
    assert [each.counts.tolist() for each in several] == [[5] * 8, [1] * 8, [8] * 8]
    assert tokens_of(several) == tokens_of(single)
    assert logprobs_of(several) == logprobs_of(single) != {}
    assert all(each.device_seconds > 0 for each in several)


def test_a_draft_model_catches_up_after_them(tiny_folder):
    runner = load(tiny_folder, spec_model=str(tiny_folder))
    poison(runner.speculator.drafter.model_forward)
    plan = admit(runner, *mixed_requests())
    for _ in range(2):
        runner.launch(replace(plan, steps=7)).result()
        result = runner.launch(replace(plan, drafts=2 * plan.counts)).result()
        assert result.counts.tolist() == [3] * 8


def test_a_grammar_masks_each_of_the_steps(worded_folder):
    runner, grammar = load(worded_folder), LLMatcher.grammar_from_regex("(ab|c d){20}")
    samplings = [Sampling(max_tokens=9, temperature=1.0, grammar=each) for each in (grammar, "")]
    requests = [[1, 2], [3]], samplings
    several = decode(runner, requests, [4, 5])
    assert tokens_of(several) == tokens_of(decode(runner, requests, [1] * 9))
    assert [each.counts.tolist() for each in several] == [[4, 4], [5, 5]]


def test_the_tokens_before_a_failure_stand(worded_folder):
    """Once the grammar is complete it allows only the end token, which min_tokens forbids."""
    runner = load(worded_folder)
    ends = frozenset(runner.spec.model.eos_ids)
    grammar = LLMatcher.grammar_from_regex("[0-9]{2}")
    doomed = Sampling(max_tokens=9, min_tokens=9, stop_ids=ends, grammar=grammar, logprobs=1)
    [result] = decode(runner, ([[1, 2], [3]], [doomed, Sampling(max_tokens=9)]), [5])
    assert (result.counts.tolist(), len(result.token_ids)) == ([2, 5], 7)
    assert (result.errors, len(result.logprobs[0].chosen)) == ({0: NOTHING_TO_CHOOSE}, 2)
