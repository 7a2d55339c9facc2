"""Data-parallel attention with the real executor, beside a pipeline and through real services."""

import re
from contextlib import closing
from itertools import chain

import pytest

from gpu_worker.checkpoint.hub import fetch_tokenizer
from gpu_worker.multiproc.node import ReplicaBroken
from octavo import Client, SamplingParams
from octavo_core.protocol.request import Sampling
from octavo_core.text.tokenizer import Tokenizer
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import (
    Driver,
    assert_same_answers,
    load,
    mixed_requests,
    random_prompts,
)
from tests.support.fake_engine import MODEL
from tests.support.replicas import alive, rank_processes, start
from tests.support.services import PATIENCE, free_port, wait_for

pytestmark = pytest.mark.slow

PATTERN = "[a-f]{4} [0-9]{3}"


class TestTwoAttentionRanksInTwoStages:
    """They share one replica, and the last one kills it."""

    @pytest.fixture(scope="class")
    @staticmethod
    def engines(tmp_path_factory):
        folder, tokenizer = tmp_path_factory.mktemp("model"), fetch_tokenizer(MODEL)
        write_checkpoint(folder, "qwen3_moe", vocab_size=49155, tokenizer=tokenizer)
        layout = {"data_parallel_attention_size": 2}
        # The model drafts for itself, so drafts are accepted.
        with (
            closing(start(folder, stages=2, parallel=layout, spec_model=str(folder))) as replica,
            closing(load(folder)) as alone,
        ):
            yield replica, alone

    def test_it_is_one_replica_with_the_sum_of_its_ranks_limits(self, engines):
        spread, alone = (engine.spec for engine in engines)
        assert spread.model == alone.model
        assert spread.num_blocks == 2 * alone.num_blocks
        assert spread.max_num_seqs == 2 * alone.max_num_seqs

    def test_draws_logprobs_and_drafts_give_one_ranks_answers(self, engines):
        replica, alone = engines
        requests = mixed_requests(max_tokens=12)
        answers = Driver(replica, drafts=[3, 0, 1], num_blocks=18).generate(*requests)
        assert_same_answers(answers, Driver(alone).generate(*requests))
        assert all(answer.accepted for answer in answers[:4])

    def test_a_grammar_holds_on_either_rank(self, engines):
        replica, alone = engines
        stop_ids, prompts = frozenset(replica.spec.model.eos_ids), random_prompts([23, 5, 40])
        grammar = f"start: /{PATTERN}/"
        sampling = Sampling(max_tokens=12, temperature=1.0, stop_ids=stop_ids, grammar=grammar)
        outputs = Driver(replica, drafts=[2, 0]).tokens(prompts, sampling)
        assert outputs == Driver(alone).tokens(prompts, sampling)
        tokenizer = Tokenizer(replica.tokenizer_bundle)
        assert all(re.fullmatch(PATTERN, tokenizer.decode(output[:-1])) for output in outputs)

    def test_the_death_of_a_rank_with_no_request_ends_all_the_others(self, engines):
        ranks, driver = rank_processes(), Driver(engines[0])
        driver.submit([1, 2, 3], Sampling(max_tokens=200))
        driver.step()
        ranks[1].kill()
        with pytest.raises(ReplicaBroken, match="Rank 1 has died"):
            driver.finish()
        assert not any(map(alive, ranks.values()))


def test_two_nodes_serve_hit_their_caches_and_fail_over_when_a_rank_is_killed(cluster, tmp_path):
    folder, scheduler = write_checkpoint(tmp_path, "mixtral"), cluster.scheduler()
    router = cluster.router(scheduler, replica_timeout=PATIENCE)
    layout = {"data_parallel_attention_size": 2, "nnodes": 2, "master_port": free_port()}
    flags = {"device": "cpu", "rank_timeout": 60, "num_gpu_blocks_override": 40}
    nodes = [cluster.worker(folder, scheduler, node_rank=n, **layout, **flags) for n in (0, 1)]
    reference, prompts = reference_model(folder), random_prompts([40] * 4)
    expected = [greedy(reference, prompt, 100) for prompt in prompts]
    cluster.ready()
    assert "with 1280 tokens of KV" in scheduler.log
    ranks = [rank_processes(node.process.pid)[i] for i, node in enumerate(nodes)]

    with Client(router.grpc_address) as client:
        for prompt, tokens in zip(prompts, expected, strict=True):
            reply = client.generate(prompt, SamplingParams(max_tokens=4, temperature=0))
            assert reply.outputs[0].token_ids == tokens[:4]
        params = SamplingParams(max_tokens=100, temperature=0)
        streams = [client.generate_stream(prompt, params) for prompt in prompts]
        streams = [chain([next(stream)], stream) for stream in streams]
        ranks[1].kill()
        cluster.worker(folder, scheduler, device="cpu")
        streams = [list(stream) for stream in streams]

    assert [[t for delta in deltas for t in delta.token_ids] for deltas in streams] == expected
    assert [deltas[-1].usage.cached_tokens for deltas in streams] == [32] * 4
    assert any(deltas[-1].receipt.migrations for deltas in streams)
    assert [node.wait() for node in nodes] == [1, 1]
    wait_for(lambda: not any(map(alive, ranks)), "every rank to end")
