"""Every mixture of experts, with its experts dealt out to four attention ranks on gloo."""

from contextlib import closing
from functools import cache

import numpy as np
import pytest

from octavo_core.protocol.request import Sampling
from tests.support import journeys
from tests.support.attention_ranks import Ranks
from tests.support.checkpoints import FAMILIES, reference_model, write_checkpoint
from tests.support.driving import Driver, random_prompts

SPARSE = [name for name, config in FAMILIES.items() if "expert" in repr(config)]
GREEDY = Sampling(max_tokens=6, logprobs=20)


@pytest.fixture(scope="module")
def ranks():
    with closing(Ranks()) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @cache
    def folder_and_reference(family):
        folder = write_checkpoint(tmp_path_factory.mktemp(family), family)
        return folder, reference_model(folder)

    return folder_and_reference


@pytest.mark.parametrize("family", SPARSE)
def test_a_family_gives_transformers_logits_with_some_ranks_idle(ranks, checkpoint, family):
    folder, reference = checkpoint(family)
    engine, prompts = ranks.load(folder), random_prompts([41, 4, 17, 1, 9, 23])
    samplings = [Sampling(max_tokens=length, logprobs=20) for length in (12, 3, 5, 9, 3, 3)]
    driver = Driver(engine, drafts=[0], max_num_batched_tokens=16)
    for prompt, answer in zip(prompts, driver.generate(prompts, samplings), strict=True):
        assert answer.token_ids == journeys.assert_logprobs(reference, prompt, answer)
    assert {1, 4} <= set(map(len, engine.busy))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_no_bit_depends_on_the_batch_or_on_the_rank(ranks, checkpoint, dtype):
    engine = ranks.load(checkpoint("qwen3_moe")[0], dtype=dtype, spec_tokens=0)
    prompt, *others = random_prompts([19, 30, 2, 11, 7])
    [alone] = Driver(engine).generate([prompt], GREEDY)
    assert {0} == set.union(*engine.busy)
    for place in (1, 2, 3):  # of the queue, and so of the ranks
        driver = Driver(engine, max_num_batched_tokens=5 + 9 * place, steps=place)
        answers = [driver.submit(each, GREEDY) for each in (*others[:place], prompt, *others)]
        driver.step()
        assert driver.planner._requests[place].running.attention_rank == place
        driver.finish()
        np.testing.assert_array_equal(answers[place].logprobs.top, alone.logprobs.top)


@pytest.mark.slow
@pytest.mark.parametrize("journey", journeys.JOURNEYS, ids=lambda journey: journey.__name__)
def test_recurrent_state_stays_with_its_request_on_every_journey(ranks, checkpoint, journey):
    folder, reference = checkpoint("qwen3_next")
    journey(ranks.load(folder), reference)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "experts"), [("gpt_oss", False), ("glm4_moe", True)])
def test_two_tensor_groups_exchange_slices_or_whole_experts(ranks, checkpoint, family, experts):
    """One family's experts have biases and the other has a shared expert, each to be added once."""
    folder, reference = checkpoint(family)
    journeys.in_tiny_chunks(ranks.load(folder, tensor=2, experts=experts), reference)


@pytest.mark.slow
def test_ranks_that_pad_as_gpus_do_agree_on_graphs_and_on_eager_steps(ranks, checkpoint):
    folder, reference = checkpoint("qwen3_moe")
    engine = ranks.load(folder, graphs=True, max_num_seqs=4, max_num_batched_tokens=64)
    for journey in (journeys.alone, journeys.in_a_crowd, journeys.with_drafts_rejected):
        journey(engine, reference)


@pytest.mark.slow
def test_a_rank_that_fails_amid_the_replay_check_does_not_wait_for_ever(ranks, checkpoint):
    """The others are in an exchange with it. They all end, and a later test starts new ones."""
    folder, _ = checkpoint("qwen3_moe")
    ranks.load(folder)
    ranks.ask("break_replay", 2)
    with pytest.raises(AssertionError, match=r"Rank 2 failed a check \(.*planted.*--enforce-eager"):
        ranks.load(folder, kernel_check="step-down")
