"""A hybrid model's snapshots, under the real planner. A cold run is what each hit must equal."""

import logging
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from gpu_worker.runner.dummy_plan import dummy_plan
from gpu_worker.startup import kv_sizing
from octavo import LLM, SamplingParams
from octavo_core.protocol.plan import StateCopy
from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import Driver, load, poison, random_prompts
from tests.support.journeys import assert_logprobs
from tests.support.replicas import start

DRAFTING = {"spec_method": "ngram", "spec_tokens": 3, "num_gpu_blocks_override": 4096}
# Of two tokens, so that n-grams always have a draft, and half of those fail.
COIN = {"temperature": 100.0, "allowed_token_ids": frozenset({5, 77})}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return write_checkpoint(folder, "qwen3_5", max_position_embeddings=4096)


@pytest.fixture(scope="module")
def llm(folder):
    with closing(LLM(str(folder), device="cpu", kernel_check="off")) as llm:
        yield llm


@pytest.mark.parametrize(("prompt_tokens", "reply_tokens"), [(1950, 50), (40, 1960)])
def test_the_second_turn_of_2000_tokens_reuses_nine_tenths(llm, prompt_tokens, reply_tokens):
    prompt, question = random_prompts([prompt_tokens, 20], seed=prompt_tokens)
    params = SamplingParams(max_tokens=reply_tokens, seed=1, ignore_eos=True)
    [first] = llm.generate([prompt], params)
    second_turn = [*prompt, *first.outputs[0].token_ids, *question]
    params = SamplingParams(max_tokens=30, temperature=0, logprobs=5, ignore_eos=True)
    [warm] = llm.generate([second_turn], params)
    llm.reset_prefix_cache()
    [cold] = llm.generate([second_turn], params)
    assert (warm.num_cached_tokens, cold.num_cached_tokens) == (1984, 0)
    assert warm.outputs[0].token_ids == cold.outputs[0].token_ids
    assert warm.outputs[0].logprobs == cold.outputs[0].logprobs


def second_turns(engine, reference, **options):
    """Three chats at once, whose second turns resume from snapshots made amid their replies."""
    driver, prompts = Driver(engine, **options), random_prompts([3, 10, 21])
    samplings = [Sampling(max_tokens=60, seed=seed, **COIN) for seed in range(3)]
    firsts = driver.generate(prompts, samplings)
    turns = [[*prompt, *first.token_ids, 9] for prompt, first in zip(prompts, firsts, strict=True)]
    seconds = driver.generate(turns, Sampling(max_tokens=4, logprobs=20))
    assert [each.cached_tokens for each in seconds] == [48, 64, 80]
    for turn, answer in zip(turns, seconds, strict=True):
        assert answer.token_ids == assert_logprobs(reference, turn, answer)
    return firsts


def test_state_saved_amid_drafts_is_that_of_the_accepted_tokens(folder):
    with closing(load(folder, **DRAFTING)) as runner:
        for window in (1, 3):
            poison(runner.model_forward)
            firsts = second_turns(runner, reference_model(folder), window=window, drafts=[3, 2, 3])
            assert all(0 < each.accepted < each.drafted for each in firsts)


def test_state_is_saved_between_the_steps_of_a_plan(folder):
    with closing(load(folder, num_gpu_blocks_override=4096)) as runner:
        poison(runner.model_forward)
        second_turns(runner, reference_model(folder), window=3, steps=7)


@pytest.mark.slow
def test_stages_with_no_attention_and_with_no_state_share_their_snapshots(tmp_path):
    kinds = ["linear_attention"] * 2 + ["full_attention"] * 2
    folder = write_checkpoint(tmp_path, "qwen3_5", layer_types=kinds)
    with closing(start(folder, tensor=2, stages=2, **DRAFTING)) as replica:
        second_turns(replica, reference_model(folder), window=3, drafts=[3, 2, 3])


def test_a_model_with_no_attention_at_all_has_hits(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_5", layer_types=["linear_attention"] * 4)
    with closing(load(folder, num_gpu_blocks_override=8192)) as runner:
        second_turns(runner, reference_model(folder))


def test_a_hybrid_drafts_perfectly_for_itself_after_a_hit_too(folder):
    [prompt], reference = random_prompts([40]), reference_model(folder)
    with closing(load(folder, spec_model=str(folder), num_gpu_blocks_override=2048)) as runner:
        driver = Driver(runner, drafts=[2])
        for text, cached in ((prompt, 0), ([*prompt, 1, 2, 3], 32)):
            [answer] = driver.generate([text], Sampling(max_tokens=16))
            assert (answer.cached_tokens, answer.token_ids) == (cached, greedy(reference, text, 16))
            assert answer.accepted == answer.drafted > 0


def test_a_hybrid_draft_model_forgets_its_rejected_drafts(folder, tmp_path):
    """Each step's drafts must be those of transformers, which reads the accepted text afresh."""
    other = write_checkpoint(tmp_path, "qwen3_5", seed=1)
    [prompt], reference, steps = random_prompts([9]), reference_model(other), []
    with closing(load(folder, spec_model=str(other), spec_tokens=3)) as runner:
        drafter, table = runner.speculator.drafter, runner.request_table
        propose = drafter.propose

        def watched(rows, wanted):
            propose(rows, wanted)
            known, tokens = int(table.computed[0]) + 1, table.tokens[0].tolist()
            steps.append((tokens[:known], tokens[known : known + int(table.drafted[0])]))

        drafter.propose = watched
        Driver(runner, drafts=[3, 1, 0, 2]).generate([prompt], Sampling(max_tokens=12))
    assert len(steps) > 5
    for text, drafts in steps:
        assert drafts and drafts == greedy(reference, text, len(drafts))


def test_as_many_requests_run_as_there_is_memory_for_their_state(folder, monkeypatch, caplog):
    monkeypatch.setattr(kv_sizing, "available_memory", lambda: 5 * 2**20 * 2)
    with (
        caplog.at_level(logging.INFO),
        closing(load(folder, num_gpu_blocks_override=None, max_num_seqs=256)) as runner,
    ):
        pool, seqs = runner.model_forward.pool, runner.spec.max_num_seqs
        assert 0.9 * 2**20 < pool.slots.nbytes <= 2**20
        assert 1.9 * 2**20 < pool.slots.nbytes + pool._memory.nbytes <= 2 * 2**20
        assert f"memory for the state of {seqs} requests" in caplog.text
        answers = Driver(runner).generate(random_prompts([2] * (seqs + 3)), Sampling(max_tokens=2))
        assert all(len(each.token_ids) == 2 for each in answers)


def test_the_slots_give_way_to_a_context_that_is_asked_for(folder, monkeypatch):
    monkeypatch.setattr(kv_sizing, "available_memory", lambda: 5 * 2**20)
    settings = {"num_gpu_blocks_override": None, "max_num_seqs": 256}
    with closing(load(folder, **settings)) as runner:
        seqs, longer = runner.spec.max_num_seqs, runner.spec.model.max_model_len * 3 // 2
    with closing(load(folder, max_model_len=longer, **settings)) as runner:
        assert runner.spec.model.max_model_len == longer
        assert runner.spec.max_num_seqs == (seqs + 1) // 2 - 1  # padding has a slot too


def test_a_plan_with_a_malformed_snapshot_is_refused(folder):
    with closing(load(folder)) as runner:
        spec = runner.spec
        plan, ids = (
            dummy_plan(spec, Sampling(max_tokens=1), [0], [4]),
            np.arange(spec.snapshot_blocks),
        )
        for fields in (
            {"row": 0, "block_ids": ids[1:]},
            {"row": 0, "block_ids": ids + spec.num_blocks},
            {"row": spec.max_num_seqs, "block_ids": ids},
            {"row": 0, "block_ids": ids, "step": 1},
        ):
            with pytest.raises(ValueError, match=r"snapshot that is not|row or step that it lacks"):
                runner.launch(replace(plan, saves=[StateCopy(**fields)]))
