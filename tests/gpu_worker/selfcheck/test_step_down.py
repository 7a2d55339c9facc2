"""Faults are planted in the fastest backend, and the tokens must still be transformers'."""

import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from gpu_worker.distributed.group import Group
from gpu_worker.forward.native_replay import NativeReplay
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.pytorch.portable import PortableOps
from gpu_worker.runner.model_runner import ModelRunner
from gpu_worker.selfcheck.faults import FaultNote, Level, WatchedEngine
from gpu_worker.service.first_step import require_finite_logits
from gpu_worker.startup.builder import load_runner
from octavo_core.errors import RestartNeeded, StartupError
from octavo_core.protocol.request import Sampling
from octavo_core.settings.worker import WorkerSettings
from tests.support.backends import use_backends
from tests.support.checkpoints import edit_weights, greedy, reference_model, write_checkpoint
from tests.support.driving import Driver, load, random_prompts

CPU = torch.device("cpu")
FAULT = "CUDA error: an illegal memory access was encountered"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("moe"), "qwen3_moe")


@pytest.fixture(scope="module")
def assert_right(folder):
    prompts, reference = random_prompts([21, 3]), reference_model(folder)
    expected = [greedy(reference, prompt, 8) for prompt in prompts]

    def check(runner):
        assert Driver(runner).tokens(prompts, Sampling(max_tokens=8)) == expected

    return check


@pytest.fixture
def start(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_worker.selfcheck.faults.cache_folder", lambda: tmp_path)
    return partial(load, folder, kernel_check="step-down")


def last_row_lost(right, ops, *args):
    product = right(ops, *args)
    return lambda x: product(x).index_fill_(0, torch.tensor([len(x) - 1]), 0)


def newest_key_lost(right, ops, queries, cache, batch, spec):
    shorter = torch.where(batch.seq_lens > 1000, batch.seq_lens - 16, batch.seq_lens)
    return right(ops, queries, cache, replace(batch, seq_lens=shorter), spec)


def does_not_compile(*_):
    raise RuntimeError("ptxas fatal: internal error\nand much more")


PLANTED = {
    "prepare_linear": ("linear", last_row_lost),
    "route": (
        "experts",
        lambda right, ops, x, s: right(ops, x, replace(s, renormalize=False)),
    ),
    "prepare_experts": ("experts", lambda right, ops, a, b, first, _: right(ops, a, b, first + 1)),
    "embed": ("embedding", lambda right, ops, table, ids, first: right(ops, table, ids * 0, first)),
    "rms_norm": (
        "norm",
        lambda right, ops, x, weight, eps, rest=None: right(ops, x, weight, 0.1, rest),
    ),
    "act_and_mul": ("activation", does_not_compile),
    "attention": ("attention", newest_key_lost),
    "rope_and_store": ("attention", lambda right, *args: right(*args[:5])),
    "sample": ("sampling", lambda right, ops, x, m: right(ops, x, replace(m, seeds=m.seeds + 1))),
}


def plant(monkeypatch, method, wrong):
    right = getattr(NativeOps, method)
    monkeypatch.setattr(NativeOps, method, lambda *args: wrong(right, *args))


def test_sound_kernels_step_nothing_down(start, assert_right, caplog):
    runner = start(kernel_check="strict")
    assert runner.spec.step_downs == {}
    assert runner.model_forward.replay
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert_right(runner)


def test_a_callers_autocast_steps_nothing_down(start):
    with torch.autocast("cpu"):
        assert start(kernel_check="strict").spec.step_downs == {}


@pytest.mark.parametrize("method", PLANTED)
def test_a_wrong_kernel_alone_is_replaced(start, assert_right, monkeypatch, caplog, method):
    kernel, wrong = PLANTED[method]
    plant(monkeypatch, method, wrong)
    runner = start()
    assert runner.spec.step_downs == {kernel: "PyTorch", "replay": "eager steps"}
    assert f"The {kernel} kernel of native" in caplog.text
    assert_right(runner)
    with pytest.raises(StartupError, match=f"{kernel} kernel.*--kernel-check strict"):
        start(kernel_check="strict")


@pytest.mark.parametrize(
    "activation", ["gelu_pytorch_tanh", "gelu"], ids=["native", "transformers"]
)
def test_a_model_whose_layers_differ_is_served_and_checked_at_each_head_size(
    tmp_path, monkeypatch, activation
):
    def wrong_when_wide(right, ops, queries, *rest):
        return right(ops, queries, *rest) * (1 + (queries.shape[2] == 32))

    write_checkpoint(tmp_path, "gemma4_text", hidden_activation=activation)
    [prompt], runner = random_prompts([21]), load(tmp_path, kernel_check="strict")
    expected = greedy(reference_model(tmp_path), prompt, 8)
    assert Driver(runner).tokens([prompt], Sampling(max_tokens=8)) == [expected]
    plant(monkeypatch, "attention", wrong_when_wide)
    assert load(tmp_path, kernel_check="step-down").spec.step_downs["attention"] == "PyTorch"


def test_unchecked_a_planted_fault_reaches_the_output(start, assert_right, monkeypatch):
    plant(monkeypatch, "prepare_linear", last_row_lost)
    runner = start(kernel_check="off", enforce_eager=True)
    with pytest.raises(AssertionError):
        assert_right(runner)


def test_with_no_sound_kernel_the_start_is_refused(start, monkeypatch):
    plant(monkeypatch, "act_and_mul", does_not_compile)
    monkeypatch.setattr(TorchOps, "act_and_mul", does_not_compile)
    with pytest.raises(StartupError, match=r"ptxas fatal: internal error\), and there is no"):
        start()


def test_a_check_that_runs_out_of_memory_says_what_to_do(start, monkeypatch):
    plant(monkeypatch, "prepare_linear", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(StartupError, match="linear kernel does not fit in the memory of cpu; free"):
        start()


@pytest.mark.parametrize("fault", ["stale batch", "wrong token", "capture"])
def test_a_wrong_replay_gives_way_to_eager_steps(start, assert_right, monkeypatch, caplog, fault):
    prepare, run = NativeReplay.prepare, NativeReplay._run

    def from_the_start(self, layout, incoming):
        requests = layout.requests.copy()
        requests[1, : layout.num_decodes] -= 1  # the offsets
        return prepare(self, replace(layout, requests=requests), incoming)

    def off_by_one(self):
        output = run(self)
        self._table.results.token_ids.bitwise_xor_(1)
        return output

    name, wrong = {
        "stale batch": ("prepare", from_the_start),
        "wrong token": ("_run", off_by_one),
        "capture": ("__init__", does_not_compile),
    }[fault]
    monkeypatch.setattr(NativeReplay, name, wrong)
    runner = start()
    assert runner.spec.step_downs == {"replay": "eager steps"}
    assert "Replayed steps failed their check" in caplog.text
    assert_right(runner)


def test_ranks_make_the_same_collectives_when_one_alone_cannot_record(folder, monkeypatch):
    """Two threads are the ranks. Their fake group fails if they meet in different collectives."""
    barrier, calls, record = threading.Barrier(2, timeout=10), {}, ModelRunner.record

    class Threads(Group):
        def meet(self, name, value):
            calls[self.rank] = name, value
            barrier.wait()
            names, values = zip(calls[0], calls[1], strict=True)
            barrier.wait()
            if names[0] != names[1]:
                pytest.fail(f"Real ranks would hang in {names}")
            return values

        def min(self, value, patience=None):
            return min(self.meet("min", value))

        def gather(self, value):
            return list(self.meet("objects", value))

        def _sum(self, partial):
            return partial.copy_(sum(self.meet("sum", partial.clone())))

        def _gather(self, own):
            return list(self.meet("gather", own.clone()))

    def fails_on_rank_0(runner, ops):
        return (does_not_compile if own.rank == 0 else record)(runner, ops)

    def step_downs(rank):
        own.rank, settings = rank, WorkerSettings(device="cpu", num_gpu_blocks_override=16)
        return load_runner(str(folder), settings, Threads(rank=rank, tp_size=2)).spec.step_downs

    own = threading.local()
    monkeypatch.setattr(ModelRunner, "record", fails_on_rank_0)
    with ThreadPoolExecutor(2) as ranks:
        assert list(ranks.map(step_downs, range(2))) == [{"replay": "eager steps"}] * 2


def test_logits_that_only_the_fast_kernels_spoil_are_caught(start, assert_right, monkeypatch):
    def spoils_real_tables(right, ops, table, *rest):
        return right(ops, table * (torch.nan if len(table) == 131 else 1), *rest)

    plant(monkeypatch, "prepare_table", spoils_real_tables)
    runner = start()
    assert runner.spec.step_downs["linear"] == "PyTorch"
    assert_right(runner)


def spoiled(folder, copy, name, value):
    """A copy of a checkpoint in which one number of one weight is changed."""
    weight = load_file(folder / "model.safetensors")[name]
    weight.view(-1)[5] = value
    edit_weights(shutil.copytree(folder, copy), add={name: weight})
    return copy


@pytest.mark.parametrize(
    ("name", "value", "mode"),
    [
        ("lm_head.weight", torch.nan, "step-down"),
        ("model.layers.1.self_attn.o_proj.weight", torch.inf, "strict"),
    ],
)
def test_a_model_with_one_bad_number_is_refused_by_its_name(folder, tmp_path, name, value, mode):
    with pytest.raises(StartupError, match=f"logits are not finite.*{name} in .*model.safetensors"):
        load(spoiled(folder, tmp_path / "broken", name, value), kernel_check=mode)


def test_sound_weights_that_overflow_are_refused(folder, tmp_path):
    huge = spoiled(folder, tmp_path / "huge", "model.norm.weight", 1e30)
    with pytest.raises(StartupError, match=r"even with PyTorch's kernels.*--dtype bfloat16"):
        load(huge, kernel_check="step-down", dtype="float16")


def test_without_the_kernel_check_a_worker_still_checks_its_logits(folder, tmp_path, assert_right):
    require_finite_logits(sound := load(folder, kernel_check="off"), str(folder), WorkerSettings())
    assert_right(sound)
    broken = spoiled(folder, tmp_path / "broken", "lm_head.weight", torch.nan)
    with pytest.raises(StartupError, match=r"logits are not finite.*lm_head.weight"):
        require_finite_logits(load(broken, kernel_check="off"), str(broken), WorkerSettings())


def test_with_no_compiler_pytorch_serves_and_the_log_says_what_to_install(
    start, assert_right, monkeypatch, caplog
):
    monkeypatch.setenv("CC", "/no/such/compiler")
    runner = start()
    assert runner.spec.step_downs == {"kernels": "PyTorch"}
    assert "install gcc or clang" in caplog.text
    assert_right(runner)


def test_each_cuda_fault_makes_the_next_start_one_step_lower(
    start, folder, assert_right, monkeypatch
):
    """Fake backends stand for Triton's two, and crash as a GPU would. The last is the GPU's own."""

    class Crashing(TorchOps):
        def attention(self, *_):
            raise RuntimeError(FAULT)

    by_speed = (Crashing(), Crashing(), PortableOps())
    use_backends(monkeypatch, *by_speed)
    with pytest.raises(RuntimeError, match=FAULT):
        start(kernel_check="strict")
    for level in (Level.NO_REPLAY, Level.SIMPLER_KERNELS, Level.PYTORCH):
        with pytest.raises(RestartNeeded, match="illegal memory access"):
            start()
        assert FaultNote(str(folder), CPU).level is level
    runner = start()
    assert runner.spec.step_downs["attention"] == "PyTorch"
    assert_right(runner)
    os.utime(FaultNote(str(folder), CPU).path, (0, 0))
    assert FaultNote(str(folder), CPU).level is Level.FULL


@pytest.mark.parametrize(("message", "level"), [(FAULT, Level.NO_REPLAY), ("other", Level.FULL)])
def test_a_fault_while_serving_is_noted_too(start, message, level):
    def result():
        raise RuntimeError(message)

    runner = start()
    runner.launch = lambda plan: SimpleNamespace(result=result)
    engine = WatchedEngine(runner, partial(FaultNote("m", CPU).watching, WorkerSettings()))
    with pytest.raises(RestartNeeded if level else RuntimeError, match=message):
        engine.launch(None).result()
    assert FaultNote("m", CPU).level is level


@pytest.mark.parametrize(
    "settings",
    [
        {"num_gpu_blocks_override": 1, "block_size": 1},
        {"max_num_batched_tokens": 1, "max_num_seqs": 1},
        {"max_model_len": 2},
        {"dtype": "bfloat16", "spec_method": "ngram"},
    ],
    ids=str,
)
def test_the_check_fits_any_limits(start, settings):
    assert start(kernel_check="strict", **settings).spec.step_downs == {}
