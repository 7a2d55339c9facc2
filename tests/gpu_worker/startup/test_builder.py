import json
import logging
import shutil
import weakref
from unittest.mock import Mock

import psutil
import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.platform import device
from gpu_worker.selfcheck.faults import FaultNote
from gpu_worker.selfcheck.step_down import StepDown
from gpu_worker.startup import kv_sizing
from gpu_worker.startup.builder import load_runner
from gpu_worker.startup.parts import RunnerParts
from gpu_worker.startup.warmup import run_dummy_steps
from octavo_core.errors import StartupError
from octavo_core.protocol.replica import KVGroupSpec
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support.checkpoints import write_checkpoint
from tests.support.driving import Driver, load

BLOCK_BYTES = 2 * 3 * 2 * 16 * 4 * 4  # keys and values, layers, heads, width, tokens, float32


def with_memory_for(blocks, monkeypatch):
    monkeypatch.setattr(
        kv_sizing, "available_memory", lambda: blocks * BLOCK_BYTES / kv_sizing.CPU_SHARE
    )


def test_the_context_is_the_longest_that_fits_and_the_log_says_so(tiny_folder, monkeypatch, caplog):
    with_memory_for(10.5, monkeypatch)
    with caplog.at_level(logging.INFO):
        runner = load(tiny_folder, num_gpu_blocks_override=None)
    assert (runner.spec.num_blocks, runner.spec.model.max_model_len) == (10, 41)
    assert (
        sum(c.keys.nbytes + c.values.nbytes for c in runner.model_forward.pool.caches)
        == 10 * BLOCK_BYTES
    )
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


@pytest.mark.parametrize(
    ("token_bytes", "context", "tokens"),
    [(2**16, 2048, 32_768), (2**16, 40_960, 4 * 40_960), (2**13, 2048, 2**30 // 2**13)],
)
def test_a_cpu_pool_does_not_grow_with_a_large_machine(token_bytes, context, tokens):
    demand = kv_sizing.KVDemand([KVGroupSpec()], 16, 16 * token_bytes, step_tokens=512)
    assert 16 * kv_sizing.cpu_blocks(256, context, demand, room=2**42) == tokens


def test_an_attention_ranks_pool_leaves_room_for_its_exchange(tmp_path, monkeypatch):
    with_memory_for(3000, monkeypatch)
    monkeypatch.setattr(Group, "min", lambda _, value: value)
    monkeypatch.setattr(Group, "gather", lambda group, value: [value] * group.size)
    folder = str(write_checkpoint(tmp_path, "mixtral"))
    settings = WorkerSettings(device="cpu", block_size=4, kernel_check="off")
    alone, one_of_four = (load_runner(folder, settings, Group(dp_size=n)).spec for n in (1, 4))
    received = 4 * 512 * 96 * 4  # ranks, tokens, hidden size, float32
    assert (alone.num_blocks - one_of_four.num_blocks) * BLOCK_BYTES > 2 * received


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


@pytest.fixture
def gpu_machine(tmp_path, monkeypatch):
    """Two mock cards, an Ampere and a Turing, and a folder that holds gcc and Python.h."""
    cuda = Mock(device_count=lambda: 2, get_device_capability=[(8, 0), (7, 5)].__getitem__)
    cuda.get_device_name.return_value = "Tesla T4"
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(device, "sysconfig", Mock(get_path=lambda *_: str(tmp_path)))
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    for name in ("gcc", "Python.h"):
        (tmp_path / name).touch(0o755)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "missing", "compiler", "message"),
    [
        ("cuda:1", None, None, r"GPU 1 \(Tesla T4\).*7\.5.*Ampere.*--device"),
        ("auto", "gcc", None, "C compiler.*none is on PATH.*install gcc"),
        ("cuda", None, "icc", "C compiler.*CC names 'icc'"),
        ("cuda", "Python.h", None, "no Python.h.*python3-dev"),
    ],
)
def test_a_gpu_that_triton_cannot_use_gets_one_sentence(
    gpu_machine, monkeypatch, name, missing, compiler, message
):
    if missing:
        (gpu_machine / missing).unlink()
    if compiler:
        monkeypatch.setenv("CC", compiler)
    with pytest.raises(StartupError, match=message) as raised:
        load(gpu_machine, device=name)  # before any model is looked for
    assert ". " not in str(raised.value)
    assert device.choose_device(WorkerSettings(device="cpu")).type == "cpu"


@pytest.mark.parametrize("compiler", ["gcc", "clang", "named"])
def test_any_compiler_that_triton_would_find_will_do(gpu_machine, monkeypatch, compiler):
    path = (gpu_machine / "gcc").rename(gpu_machine / compiler)
    if compiler == "named":
        monkeypatch.setenv("CC", str(path))
    assert device.choose_device(WorkerSettings()) == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("settings", "room"),
    [({}, 6750), ({"max_num_batched_tokens": 64}, 6000), ({"enforce_eager": True}, 7000)],
)
def test_the_gpu_pool_leaves_scratch_memory_for_graphs(tiny_folder, monkeypatch, settings, room):
    """A step takes 1,000 bytes, and the largest graph has 2,048 tokens or a step's budget."""
    settings = WorkerSettings(**{"max_num_batched_tokens": 8192} | settings)
    cpu, group = torch.device("cpu"), Group.single()
    step_down = StepDown(settings, group, cpu, FaultNote("tiny", cpu))
    parts = RunnerParts(str(tiny_folder), settings, group, cpu, step_down)
    cuda = Mock(memory_reserved=lambda _: 0, max_memory_reserved=lambda _: 1000)
    cuda.mem_get_info.return_value = (13_000, 20_000)
    monkeypatch.setattr(torch, "cuda", cuda)
    assert kv_sizing.gpu_room(parts.device, Mock(), 0.75, parts.graph_share, 20_000) == room


@pytest.mark.parametrize(
    ("utilization", "others", "room"), [(0.45, 0, 19), (0.45, 36, 19), (0.9, 0, 55), (0.9, 20, 39)]
)
def test_a_worker_takes_its_share_of_a_gpu_whatever_others_hold(
    monkeypatch, caplog, utilization, others, room
):
    """In GiB: the card has 80, the weights take 16 and a step 1. A crowded card keeps 4 free."""
    gib = kv_sizing.GIB
    cuda = Mock(memory_reserved=lambda _: 0, max_memory_reserved=lambda _: gib)
    cuda.mem_get_info.return_value = ((80 - others - 16) * gib, 80 * gib)
    monkeypatch.setattr(torch, "cuda", cuda)
    assert kv_sizing.gpu_room(None, Mock(), utilization, 0, (80 - others) * gib) == room * gib
    assert ("other processes leave only 60.0" in caplog.text) == (others == 20)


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


def test_the_model_spec_takes_in_the_tokenizer_and_its_template(worded_folder):
    spec = load(worded_folder).spec.model
    retemplated = load(worded_folder, chat_template="{{ messages[0].content }}").spec.model
    assert spec.eos_ids == (2,)  # the config names none
    assert spec.identity != retemplated.identity
    assert spec.tokenizer_digest != retemplated.tokenizer_digest


@pytest.mark.parametrize(
    ("quota", "ranks", "variable", "threads"),
    [(3.5, 1, None, [3]), (0.5, 1, None, [1]), (99, 2, None, [8]), (2, 1, "5", [])],
)
def test_threads_keep_to_the_quota_unless_told_otherwise(
    monkeypatch, quota, ranks, variable, threads
):
    chosen = []
    monkeypatch.setattr(device.os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    monkeypatch.setattr("octavo_core.runtime.cgroup.cpu_quota", lambda *_: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    device.limit_threads(ranks)
    assert chosen == threads


def test_closing_twice_is_harmless_and_lets_go_of_the_pool(tiny_folder):
    runner = load(tiny_folder)
    pool = weakref.ref(runner.model_forward.pool.caches[0].keys)
    runner.close()
    runner.close()
    assert pool() is None


@pytest.mark.gpu(alone=True)
def test_a_measured_gpu_pool_leaves_room_for_the_largest_step(tiny_folder):
    runner = load(tiny_folder, device="cuda", num_gpu_blocks_override=None, block_size=16)
    run_dummy_steps(runner)
    free, total = torch.cuda.mem_get_info()
    runner.close()
    assert 0.02 < free / total < 0.15
