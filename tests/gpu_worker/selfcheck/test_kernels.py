from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from gpu_worker.distributed.group import Group
from gpu_worker.kernels import reference
from gpu_worker.kernels.mixed import Kernel
from gpu_worker.kernels.ops import Ops
from gpu_worker.kernels.pytorch.portable import PortableOps
from gpu_worker.kernels.select import find_backends
from gpu_worker.selfcheck.case import TOLERANCES, tolerance_of
from gpu_worker.selfcheck.kernels import check_kernel
from gpu_worker.selfcheck.shapes import shapes_of
from tests.support.checkpoints import write_checkpoint
from tests.support.marks import each_device
from tests.support.opening import opened


def test_every_method_of_ops_belongs_to_a_checked_kernel():
    methods = {name for name in dir(Ops) if not name.startswith("_")}
    methods -= {"launcher", "rounding_weights"}  # they describe a backend, and compute nothing
    assert sorted(name for kernel in Kernel for name in kernel.value) == sorted(methods)


# From the model below.
ABSENT = {
    Kernel.DELTA_NET,
    Kernel.ENCODER,
    Kernel.LATENT_ATTENTION,
    Kernel.LORA,
    Kernel.QUANTIZED_LINEAR,
    Kernel.QUANTIZED_EXPERTS,
}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """Dense and expert layers, head norms, and a window."""
    sliding = {"use_sliding_window": True, "sliding_window": 40}
    folder = write_checkpoint(tmp_path_factory.mktemp("moe"), "qwen3_moe", **sliding)
    return opened(folder).config


@each_device
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("group", [Group(), Group(rank=1, tp_size=2, expert_parallel=True)])
@torch.inference_mode()
def test_every_backend_passes_with_room_to_spare(config, device, dtype, group):
    shapes, device = shapes_of(config, group, dtype, 16), torch.device(device)
    for ops in (*find_backends(device).by_speed, PortableOps()):
        for kernel in set(Kernel) - ABSENT:
            outcomes = list(check_kernel(kernel, ops, shapes, device))
            assert outcomes
            assert [each for each in outcomes if not each.error < TOLERANCES[dtype] / 2] == []


@pytest.fixture(scope="module")
def latent_config(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("latent"), "deepseek_v3")
    return opened(folder).config


@each_device
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@torch.inference_mode()
def test_latent_attention_passes_with_room_to_spare(latent_config, device, dtype):
    shapes, device = shapes_of(latent_config, Group(), dtype, 16), torch.device(device)
    for ops in (*find_backends(device).by_speed, PortableOps()):
        outcomes = check_kernel(Kernel.LATENT_ATTENTION, ops, shapes, device)
        assert max(each.error for each in outcomes) < TOLERANCES[dtype] / 2


LATENT_FAULTS = {
    "prepare_head_linear": lambda weight: (weight.roll(1, 0),),
    "latent_rope_and_store": lambda q, c, rope, *rest: (
        q,
        c,
        replace(rope, interleaved=False),
        *rest,
    ),
    "latent_attention": lambda absorbed, turned, *rest: (absorbed, turned * 0, *rest),
}


@pytest.mark.parametrize("method", LATENT_FAULTS)
def test_each_latent_operation_that_is_wrong_fails(latent_config, method):
    ops, shapes = PortableOps(), shapes_of(latent_config, Group(), torch.bfloat16, 16)
    right = getattr(ops, method)
    setattr(ops, method, lambda *given: right(*LATENT_FAULTS[method](*given)))
    outcomes = check_kernel(Kernel.LATENT_ATTENTION, ops, shapes, torch.device("cpu"))
    assert any("an error of" in (each.problem or "") for each in outcomes)


SAMPLING_FAULTS = {
    "no top-k": lambda m: replace(m, top_ks=m.top_ks * 0),
    "no top-p": lambda m: replace(m, top_ps=m.top_ps * 0 + 1),
    "no min-p": lambda m: replace(m, min_ps=m.min_ps * 0),
    "all greedy": lambda m: m if m.any_random else replace(m, temperatures=m.temperatures + 9),
    "none truncated": lambda m: m if m.any_truncated else replace(m, seeds=m.seeds + 1),
}


@pytest.mark.parametrize("vocab_size", [131, 32_000])
@pytest.mark.parametrize("fault", SAMPLING_FAULTS.values(), ids=SAMPLING_FAULTS)
def test_a_sampler_that_is_wrong_on_one_path_fails(config, vocab_size, fault):
    shapes = replace(shapes_of(config, Group(), torch.float32, 16), vocab_size=vocab_size)
    ops = SimpleNamespace(sample=lambda logits, metadata: reference.sample(logits, fault(metadata)))
    outcomes = check_kernel(Kernel.SAMPLING, ops, shapes, torch.device("cpu"))
    assert any("an error of" in (each.problem or "") for each in outcomes)


@pytest.mark.parametrize(
    ("precision", "on_cpu", "on_gpu"),
    [("highest", 1e-4, 1e-4), ("high", 5e-3, 5e-3), ("medium", 3e-2, 5e-3)],
)
def test_float32_is_held_to_the_precision_that_the_program_chose(precision, on_cpu, on_gpu):
    torch.set_float32_matmul_precision(precision)
    try:
        found = [tolerance_of(torch.float32, torch.device(kind)) for kind in ("cpu", "cuda")]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert found == [on_cpu, on_gpu]
