import json
import logging
import shutil
import weakref

import psutil
import pytest
import torch

from gpu_worker import device, memory
from gpu_worker.rehearsal import rehearse
from octavo_core.errors import StartupError
from octavo_core.request import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import Driver, load

BLOCK_BYTES = 2 * 3 * 2 * 16 * 4 * 4  # keys and values, layers, heads, width, tokens, float32


def with_memory_for(blocks, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: blocks * BLOCK_BYTES / memory.CPU_SHARE)


def test_the_context_is_the_longest_that_fits_and_the_log_says_so(tiny_folder, monkeypatch, caplog):
    with_memory_for(10.5, monkeypatch)
    with caplog.at_level(logging.INFO):
        runner = load(tiny_folder, num_gpu_blocks_override=None)
    assert (runner.spec.num_blocks, runner.spec.model.max_model_len) == (10, 41)
    assert sum(c.keys.nbytes + c.values.nbytes for c in runner.executor.caches) == 10 * BLOCK_BYTES
    assert "holds 40 tokens" in caplog.text
    assert "context is 41 tokens: the most that fits, of the model's 256" in caplog.text
    assert "from the request, then generation_config.json" in caplog.text


def test_a_draft_model_shares_the_memory(tiny_folder, monkeypatch):
    with_memory_for(10.5, monkeypatch)
    runner = load(tiny_folder, num_gpu_blocks_override=None, spec_model=str(tiny_folder))
    assert runner.spec.num_blocks == 5


def test_no_draft_model_is_loaded_for_zero_drafts(tiny_folder):
    runner = load(tiny_folder, spec_model="/no/such/folder", spec_tokens=0)
    assert (runner.spec.spec_tokens, runner.speculator.drafter) == (0, None)


def test_a_cpu_pool_is_no_larger_than_its_rows_can_fill(tiny_folder, monkeypatch):
    with_memory_for(10**6, monkeypatch)
    runner = load(tiny_folder, num_gpu_blocks_override=None, max_num_seqs=3, max_model_len=10)
    assert runner.spec.num_blocks == 9


def test_a_cpu_pool_takes_no_memory_until_it_is_used(tiny_folder, tiny_runner):
    before = psutil.Process().memory_info().rss
    runner = load(tiny_folder, num_gpu_blocks_override=2**30 // BLOCK_BYTES)
    Driver(runner, num_blocks=8).generate([[1, 2, 3]], Sampling(max_tokens=3))
    assert psutil.Process().memory_info().rss - before < 2**28


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 257}, "--max-model-len 257 is more than the 256"),
        ({"max_model_len": 42, "num_gpu_blocks_override": 10}, "42 does not fit.*41.*override"),
        ({"num_gpu_blocks_override": None}, "No memory is left.*--num-gpu-blocks-override"),
        ({"num_gpu_blocks_override": 2**40}, "does not fit.*lower --num-gpu-blocks-override"),
        ({"block_size": 12}, "--block-size must be a power of two"),
        ({"device": "tpu"}, "--device must be"),
        ({"device": "cuda:99"}, "GPU 99.*--device"),
        ({"spec_method": "draft_model"}, "needs --spec-model"),
        ({"spec_method": "ngram", "spec_model": "x"}, "leave out --spec-model"),
    ],
)
def test_what_cannot_start_gets_one_sentence(tiny_folder, monkeypatch, settings, message):
    with_memory_for(0.5, monkeypatch)
    with pytest.raises(StartupError, match=message) as raised:
        load(tiny_folder, **settings)
    assert ". " not in str(raised.value)


def test_the_identity_covers_what_changes_tokens_and_nothing_else(tiny_folder, tmp_path):
    def identity(folder=tiny_folder, **settings):
        return load(folder, **settings).spec.model.identity

    moved = shutil.copytree(tiny_folder, tmp_path / "moved")
    assert identity() == identity(
        moved, served_model_name="x", max_model_len=9, spec_method="ngram"
    )
    (moved / "generation_config.json").write_text(json.dumps({"eos_token_id": 5}))
    others = [
        identity(moved),
        identity(write_checkpoint(tmp_path / "weights", seed=1)),
        identity(write_checkpoint(tmp_path / "rope", rope_theta=500.0)),
        identity(dtype="bfloat16"),
        identity(block_size=8),
    ]
    assert len({identity(), *others}) == 6


def test_the_card_takes_in_the_tokenizer_and_its_template(worded_folder):
    card = load(worded_folder).spec.model
    retemplated = load(worded_folder, chat_template="{{ messages[0].content }}").spec.model
    assert card.eos_ids == (2,)  # the config names none
    assert card.identity != retemplated.identity
    assert card.tokenizer_digest != retemplated.tokenizer_digest


@pytest.mark.parametrize(
    ("quota", "ranks", "variable", "threads"),
    [(3.5, 1, None, [3]), (0.5, 1, None, [1]), (99, 2, None, [8]), (2, 1, "5", [])],
)
def test_threads_keep_to_the_quota_unless_told_otherwise(
    monkeypatch, quota, ranks, variable, threads
):
    chosen = []
    monkeypatch.setattr(device.os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    monkeypatch.setattr(device, "cpu_quota", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    device.limit_threads(ranks)
    assert chosen == threads


def test_closing_twice_is_harmless_and_lets_go_of_the_pool(tiny_folder):
    runner = load(tiny_folder)
    pool = weakref.ref(runner.executor.caches[0].keys)
    runner.close()
    runner.close()
    assert pool() is None


@pytest.mark.gpu
def test_a_measured_gpu_pool_leaves_room_for_the_largest_step(tiny_folder):
    runner = load(tiny_folder, device="cuda", num_gpu_blocks_override=None, block_size=16)
    rehearse(runner)
    free, total = torch.cuda.mem_get_info()
    runner.close()
    assert 0.02 < free / total < 0.15
