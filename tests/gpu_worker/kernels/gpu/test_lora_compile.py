"""The LoRA kernels compile for real GPUs, at Llama 3 8B's sizes."""

from dataclasses import replace

import pytest
import torch

from tests.support.lora_kernels import Slots
from tests.support.paged import make_batch

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.ops import TritonOps
from tests.support.triton_compile import LORA, compile_all


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("kind", [torch.bfloat16, torch.float32], ids=str)
def test_the_kernels_compile_for_real_gpus(capability, kind):

    def run():
        ops, ids = TritonOps(processors=108), torch.zeros(3, dtype=torch.int32)
        slots = Slots(ops, [(64, 8, 8)], 4096, (4096, 1024, 1024), kind)
        for x in (torch.empty(3, 4096, dtype=kind), ids):
            slots.add(torch.empty(3, 6144, dtype=kind), x, ids)
        ops.find_slots(ids, replace(make_batch([(1, 1)]), rows=ids), ids)
        ops.sort_by_slot(ids, ids, 4)

    compiled = compile_all(capability, run)
    assert {each.name for each in compiled} == LORA | {"_counting_sort"}
    if kind != torch.float32:
        dots = [each for each in compiled if "mma" in each.asm["ptx"]]
        assert {each.name for each in dots} == {"_lora_shrink", "_lora_expand"}
