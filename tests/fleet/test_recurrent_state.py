"""A hybrid model on two real workers, with a registry."""

import signal
from itertools import chain

import pytest

from octavo import Client, SamplingParams
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import random_prompts
from tests.support.services import wait_for

TOKENS = 300


@pytest.mark.slow
def test_second_turns_find_their_state_and_streams_survive_its_loss(cluster, tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_5", max_position_embeddings=4096)
    redis = cluster.redis()
    scheduler = cluster.scheduler(redis_url=redis.url)
    router = cluster.router(scheduler, redis_url=redis.url)
    workers = [cluster.worker(folder, scheduler, device="cpu") for _ in range(2)]
    reference, prompts = reference_model(folder), random_prompts([2000, 500, 500, 500])
    cluster.ready()

    with Client(router.grpc_address) as client:
        wait_for(lambda: client.models()[0].replicas == 2, "both replicas")
        params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
        turns = [
            [*each, *client.generate(each, params).outputs[0].token_ids, 7] for each in prompts
        ]
        expected = [greedy(reference, turn, TOKENS) for turn in turns]
        second = client.generate(turns[0], params)
        assert second.outputs[0].token_ids == expected[0][:8]
        assert (second.outputs[0].receipt.route_reason, second.num_cached_tokens) == (
            "prefix",
            1984,
        )

        params = SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)
        streams = [client.generate_stream(turn, params) for turn in turns]
        streams = [chain([next(stream)], stream) for stream in streams]
        workers[0].signal(signal.SIGKILL)
        streams = [list(stream) for stream in streams]

    assert [[t for delta in deltas for t in delta.token_ids] for deltas in streams] == expected
    assert any(deltas[-1].receipt.migrations for deltas in streams)
