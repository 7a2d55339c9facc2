"""Tensor, pipeline and expert parallelism at once, under the real planner.

Ranks are slow to start, so these tests share one replica, and the last one kills it.
"""

import ipaddress
import re
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from gpu_worker.checkpoint.hub import fetch_tokenizer
from gpu_worker.multiproc.node import ReplicaBroken
from octavo_core.protocol.request import Sampling
from octavo_core.text.tokenizer import Tokenizer
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import Driver, load, random_prompts
from tests.support.fake_engine import MODEL
from tests.support.replicas import alive, rank_processes, start

PROMPTS = random_prompts([23, 5, 40, 11, 17])
GREEDY = Sampling(max_tokens=12)
PATTERN = "[a-f]{4} [0-9]{3}"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tokenizer = fetch_tokenizer(MODEL)
    return write_checkpoint(
        tmp_path_factory.mktemp("model"), "qwen3_moe", vocab_size=49155, tokenizer=tokenizer
    )


@pytest.fixture(scope="module")
def replica(folder):
    # The model drafts for itself, so drafts are accepted.
    with closing(start(folder, 2, 2, experts=True, spec_model=str(folder))) as engine:
        yield engine


@pytest.fixture(scope="module")
def alone(folder):
    with closing(load(folder)) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(folder):
    reference = reference_model(folder)
    return [greedy(reference, prompt, GREEDY.max_tokens) for prompt in PROMPTS]


def test_it_looks_like_any_other_replica(replica, alone):
    assert replica.spec.model == alone.spec.model
    assert replica.tokenizer_bundle == alone.tokenizer_bundle
    assert replica.spec.pp_size == 2


def test_greedy_tokens_equal_transformers_cold_and_cached(replica, expected):
    driver = Driver(replica, drafts=[0], max_num_batched_tokens=16)
    assert driver.tokens(PROMPTS, GREEDY) == expected
    again = driver.generate(PROMPTS, GREEDY)
    assert [answer.token_ids for answer in again] == expected
    assert all(answer.cached_tokens for answer in again)


def test_preemption_changes_no_token(replica, expected):
    answers = Driver(replica, drafts=[0, 2], num_blocks=14).generate(PROMPTS, GREEDY)
    assert [answer.token_ids for answer in answers] == expected
    assert any(answer.preemptions for answer in answers)


def test_drafts_change_no_token(replica, expected):
    driver = Driver(replica, drafts=[3, 0, 5])
    answers = driver.generate(PROMPTS, GREEDY)
    assert [answer.token_ids for answer in answers] == expected
    assert all(answer.accepted for answer in answers)
    assert sum(result.draft_seconds for result in driver.results) > 0


def test_a_row_freed_with_a_step_in_flight_serves_its_next_request(replica, expected):
    driver = Driver(replica, drafts=[2], max_num_seqs=2)
    answers = [driver.submit(prompt, GREEDY) for prompt in PROMPTS]
    for _ in range(3):
        driver.step()
    driver.planner.abort(0)
    driver.planner.abort(1)
    driver.finish()
    assert [answer.token_ids for answer in answers[2:]] == expected[2:]


def test_seeded_draws_and_logprobs_equal_one_ranks(replica, alone):
    random = Sampling(max_tokens=8, temperature=0.9, top_p=0.9, repetition_penalty=1.3)
    samplings = [replace(random, seed=seed, logprobs=2, prompt_logprobs=1) for seed in range(3)]
    spread = Driver(replica, drafts=[0, 3]).generate(PROMPTS[:3], samplings)
    for ours, theirs in zip(spread, Driver(alone).generate(PROMPTS[:3], samplings), strict=True):
        assert ours.token_ids == theirs.token_ids
        np.testing.assert_allclose(ours.logprobs.top, theirs.logprobs.top, atol=2e-4)
        np.testing.assert_allclose(
            ours.prompt_logprobs.chosen, theirs.prompt_logprobs.chosen, atol=2e-4
        )


def test_a_grammar_holds_with_drafts(replica, alone):
    stop_ids = frozenset(replica.spec.model.eos_ids)
    grammar = f"start: /{PATTERN}/"
    sampling = Sampling(max_tokens=12, temperature=1.0, stop_ids=stop_ids, grammar=grammar)
    outputs = Driver(replica, drafts=[2, 0]).tokens(PROMPTS[:3], sampling)
    assert outputs == Driver(alone).tokens(PROMPTS[:3], sampling)
    tokenizer = Tokenizer(replica.tokenizer_bundle)
    assert all(re.fullmatch(PATTERN, tokenizer.decode(output[:-1])) for output in outputs)


def test_ranks_listen_on_loopback_only(replica):
    sockets = [each for rank in rank_processes().values() for each in rank.net_connections()]
    listening = [each.laddr.ip for each in sockets if each.status == "LISTEN"]
    assert listening
    assert all(ipaddress.ip_address(ip).is_loopback for ip in listening), listening


def test_a_rank_killed_mid_step_ends_all_the_others(replica):
    ranks, driver = rank_processes(), Driver(replica)
    assert sorted(ranks) == [0, 1, 2, 3]
    driver.submit(PROMPTS[0], Sampling(max_tokens=200))
    driver.step()
    ranks[1].kill()
    with pytest.raises(ReplicaBroken, match="Rank 1 has died"):
        driver.finish()
    assert not any(map(alive, ranks.values()))
    with pytest.raises(ReplicaBroken):
        replica.check()
