"""Layers in the proportions of Gemma 4 26B-A4B's, whose blocks hold twice the kernels' tokens."""

import logging
from contextlib import closing

import pytest

from octavo_core.protocol.request import Sampling
from tests.support.checkpoints import greedy, reference_model, write_checkpoint
from tests.support.driving import Driver, load, load_with_graphs, poison, random_prompts
from tests.support.journeys import JOURNEYS
from tests.support.replicas import start

SETTINGS = {"spec_method": "ngram", "spec_tokens": 3, "max_model_len": 101}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 4, "num_hidden_layers": 3}
    return write_checkpoint(tmp_path_factory.mktemp("split"), "gemma4", **sizes)


@pytest.mark.parametrize("graphs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_journey_gives_the_right_logits(folder, graphs):
    runner = load_with_graphs(folder, "cpu", **SETTINGS) if graphs else load(folder, **SETTINGS)
    with closing(runner):
        assert (runner.spec.model.block_size, runner.request_table.block_size) == (8, 4)
        assert [group.window for group in runner.spec.kv_groups] == [None, 11, 11, 11, 11]
        for journey in JOURNEYS:
            poison(runner.model_forward)
            journey(runner, reference_model(folder))


def test_the_pool_has_the_tokens_that_the_flags_ask_for_and_the_log_says_how(folder, caplog):
    with caplog.at_level(logging.INFO):
        load(folder, block_size=4, num_gpu_blocks_override=50).close()
    assert "The KV pool holds 200 tokens" in caplog.text
    assert "--block-size evenly, so a block holds 8 tokens" in caplog.text


@pytest.mark.slow
def test_a_draft_model_shares_the_split_table_and_the_identity_stays(folder):
    [prompt], reference = random_prompts([40]), reference_model(folder)
    with closing(load(folder, spec_model=str(folder))) as runner, closing(load(folder)) as plain:
        assert runner.spec.model.identity == plain.spec.model.identity
        driver = Driver(runner, drafts=[2])
        for cached in (0, 32):
            [answer] = driver.generate([prompt], Sampling(max_tokens=16))
            assert (answer.cached_tokens, answer.token_ids) == (
                cached,
                greedy(reference, prompt, 16),
            )
            assert answer.accepted == answer.drafted > 0


@pytest.mark.slow
def test_at_tensor_2_by_pipeline_2(folder):
    with closing(start(folder, tensor=2, stages=2, **SETTINGS)) as replica:
        assert replica.spec.model.block_size == 8
        for journey in JOURNEYS:
            journey(replica, reference_model(folder))
