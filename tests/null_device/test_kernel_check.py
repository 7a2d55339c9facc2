"""The start-up check, and the backends that it steps down to, run on CUDA tensors.

Every error reads as zero here. So this shows that the check raises nothing, and not that it passes.
"""

import gc
from dataclasses import replace
from itertools import count, product

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck import tuning
from gpu_worker.selfcheck.case import Inputs
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from gpu_worker.selfcheck.steps import probe
from gpu_worker.selfcheck.trials import trials
from tests.null_device.checks import CheckedEngine, forbidding
from tests.null_device.device import Kind
from tests.null_device.scenarios import MODELS, WORKLOADS, config_of
from tests.support.forms import FORMS

CUDA = torch.device("cuda")


@pytest.mark.parametrize(
    "model", ["windowed", "moe", "gpt-oss", "gemma-e2b", "gemma-moe", "glm", "hybrid", "deepseek"]
)
@torch.inference_mode()
def test_every_case_launches_on_every_backend(tmp_path, model):
    config = config_of(MODELS[model].shape, tmp_path)
    shapes = shapes_of(config, Group.single(), torch.bfloat16, 16)
    for ops in find_backends(CUDA).by_speed:
        # PyTorch's attention reads its lengths back from the device, so it cannot run here.
        reading = (Kernel.ATTENTION, Kernel.LATENT_ATTENTION) if ops.name == "PyTorch" else ()
        kernels = [k for k in Kernel if k not in reading]
        with forbidding([Kind.VIOLATION], f"checking {ops.name}"):
            outcomes = [each for k in kernels for each in check_kernel(k, ops, shapes, CUDA)]
        assert outcomes
        assert [(ops.name, each.case, each.problem) for each in outcomes if each.problem] == []
    torch.cuda.empty_cache()  # or the next start would take the cases' memory for another process's


@pytest.mark.parametrize(
    ("model", "form"), [("qwen0.6b", "W8A8"), ("qwen0.6b", "fp8-block"), ("gpt-oss", "Q4_K")]
)
@torch.inference_mode()
def test_every_quantised_case_and_candidate_launches(tmp_path, model, form):
    config = config_of(MODELS[model].shape, tmp_path)
    shapes = shapes_of(config, Group.single(), torch.bfloat16, 16)
    shapes = replace(shapes, forms=(FORMS[form],), table_forms=(FORMS[form],))
    fastest, plain, _ = find_backends(CUDA).by_speed
    kernels = Kernel.QUANTIZED_LINEAR, Kernel.QUANTIZED_EXPERTS
    with forbidding([Kind.VIOLATION], "checking and timing") as calls:
        for ops, kernel in product((fastest, plain), kernels):
            assert [each for each in check_kernel(kernel, ops, shapes, CUDA) if each.problem] == []
        for trial in trials(fastest, Inputs(shapes, CUDA, thorough=False)):
            for case in trial.cases() if trial.kernel in kernels else ():
                for candidate in trial.choice.candidates:
                    fastest.choices[trial.choice] = candidate
                    case.run()
                    tuning.gpu_seconds(case.run, milliseconds=1)
    assert ("_round_inputs" in calls[Kind.GRAPH_NODE]) == FORMS[form].rounds_inputs
    torch.cuda.empty_cache()


@pytest.fixture
def checked_start(tmp_path, monkeypatch):
    def trusting_probe(runner):
        return replace(probe(runner), finite=True)  # "all are finite" reads as zero too

    def ever_faster(work):
        """So each choice goes to its last candidate, which no unchecked start ever runs."""
        gpu_seconds(work, milliseconds=1)
        return 0.9 ** next(timings)

    timings, gpu_seconds = count(), tuning.gpu_seconds
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("gpu_worker.startup.builder.probe", trusting_probe)
    monkeypatch.setattr(tuning, "gpu_seconds", ever_faster)

    def start(**settings):
        strict = replace(MODELS["qwen0.6b"], settings={"kernel_check": "strict", **settings})
        return CheckedEngine(lambda: strict.load(tmp_path))

    return start


def kernels_of(engine, workload, kind):
    engine.steps.clear()
    WORKLOADS[workload].run(engine)
    return {name for _, calls in engine.steps for name in calls[kind]}


def test_a_checked_start_serves_with_the_winners_of_its_timings(checked_start, caplog):
    engine = checked_start()
    assert "not timed" not in caplog.text
    assert {"_matvec", "_merge_attention"} <= kernels_of(engine, "one stream", Kind.GRAPH_NODE)
    assert all(calls[Kind.GRAPH_NODE] for plan, calls in engine.steps if len(plan.rows))
    assert "_gemm" in kernels_of(engine, "batch of 256", Kind.GRAPH_NODE)
    assert any("flash_fwd" in name for name in kernels_of(engine, "prefill", Kind.LAUNCH))
    engine.runner.close()
    del engine
    gc.collect()

    warm = checked_start(enforce_eager=True, num_gpu_blocks_override=4096)
    assert not warm.start_up[Kind.CAPTURE]  # as every timing would be
    assert "_merge_attention" in kernels_of(warm, "short prompts among streams", Kind.LAUNCH)
    warm.runner.close()
