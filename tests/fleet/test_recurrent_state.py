"""A hybrid model on two real workers, with a registry."""

from itertools import chain

import pytest

from octavo import Client, SamplingParams
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import random_prompts
from tests.support.services import PATIENCE, wait_for

LONG = SamplingParams(max_tokens=4000, seed=1, ignore_eos=True)
SHORT = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@pytest.mark.slow
def test_a_second_turn_finds_its_state_and_a_stream_survives_its_loss(cluster, tmp_path):
    folder = write_checkpoint(tmp_path, "qwen3_5", max_position_embeddings=8192)
    redis = cluster.redis()
    scheduler = cluster.scheduler(redis_url=redis.url)
    router = cluster.router(scheduler, redis_url=redis.url, redis_timeout=PATIENCE)
    workers = [cluster.worker(folder, scheduler, device="cpu") for _ in range(2)]
    [prompt] = random_prompts([2000])
    cluster.ready()

    with Client(router.grpc_address) as client:
        wait_for(lambda: client.models()[0].replicas == 2, "both replicas")
        [undisturbed] = client.generate(prompt, LONG).outputs
        turn = [*prompt, *undisturbed.token_ids[:5], 7]
        [second] = client.generate(turn, SHORT).outputs
        assert (second.receipt.route_reason, second.usage.cached_tokens) == ("prefix", 1984)
        assert second.token_ids == greedy(reference_model(folder), turn, 8)

        [holder] = [each for each in workers if second.receipt.replica in each.log]
        stream = client.generate_stream(prompt, LONG)
        stream = chain([next(stream)], stream)
        holder.kill()
        deltas = list(stream)

    assert [token for delta in deltas for token in delta.token_ids] == undisturbed.token_ids
    assert deltas[-1].receipt.migrations == 1
