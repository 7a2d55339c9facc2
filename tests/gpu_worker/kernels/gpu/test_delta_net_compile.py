"""The delta net's kernels compile for real GPUs, and once for all batches."""

from dataclasses import replace

import pytest
import torch

from gpu_worker.kernels.delta_net import DeltaNetShape, DeltaNetWeights
from gpu_worker.selfcheck.delta_net_cases import Run, batch_of, stale_cache

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.delta_net import chunked_choice
from gpu_worker.kernels.gpu.ops import TritonOps
from tests.support.delta_net import FakeChunkedRule
from tests.support.triton_compile import compile_all, misaligned
from tests.support.triton_modes import recording

CPU = torch.device("cpu")
QWEN3_5_27B = DeltaNetShape(key_heads=16, value_heads=48, key_dim=128, value_dim=128, taps=4)
ODD = DeltaNetShape(key_heads=1, value_heads=3, key_dim=12, value_dim=70, taps=2, lag=3)


def launch(shape, dtype, runs, alter=lambda batch: batch):
    ops, heads = TritonOps(processors=108), shape.value_heads
    ops.choices[chunked_choice(shape, dtype)] = FakeChunkedRule()
    net = DeltaNetWeights(
        shape=shape,
        conv=torch.empty(shape.taps, shape.channels),
        rates=torch.empty(heads),
        step_bias=torch.empty(heads),
        norm=torch.empty(shape.value_dim),
        eps=1e-6,
    )
    batch = alter(batch_of(runs, 1 + shape.lag, CPU))
    x = torch.empty(len(batch.positions), sum(shape.projections), dtype=dtype)
    ops.delta_net(x, net, stale_cache(shape, 1, CPU), batch)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("capability", "shape", "dtype"),
    [
        (90, replace(QWEN3_5_27B, lag=3), torch.bfloat16),
        slow(80, replace(QWEN3_5_27B, lag=3), torch.bfloat16),
        slow(80, QWEN3_5_27B, torch.float16),
        slow(90, QWEN3_5_27B, torch.bfloat16),
        slow(80, ODD, torch.float32),
        slow(90, replace(ODD, key_dim=256, value_dim=256), torch.bfloat16),
    ],
)
def test_they_compile_and_fit(capability, shape, dtype):
    compiled = compile_all(capability, lambda: launch(shape, dtype, [Run(0, 0, 1), Run(0, 0, 9)]))
    names = {"_delta_convolve", "_delta_rule", "_delta_state", "_delta_gate"}
    assert {kernel.name for kernel in compiled} == names


def test_no_size_compiles_anything_more():
    with recording() as variants:
        launch(ODD, torch.bfloat16, [Run(0, 0, 2), Run(0, 0, 9)])
        warm = set(variants)
        for count in (1, 2, 15, 16, 17):
            runs = [Run(0, 5, 1)] * count
            for batch in (runs, [*runs, Run(0, 0, count)], [Run(0, 0, 8 + count), *runs]):
                launch(ODD, torch.bfloat16, batch)
                launch(ODD, torch.bfloat16, batch, misaligned)
    assert set(variants) == warm
