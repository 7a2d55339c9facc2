"""The quantised kernels compile for real GPUs, and fit the card with the least shared memory."""

from unittest import mock

import pytest
import torch

from gpu_worker.kernels.moe import PLAIN
from tests.support.forms import FORMS, matrix_of

pytest.importorskip("triton")

from gpu_worker.kernels.gpu.ops import TritonOps
from gpu_worker.kernels.gpu.quantized_linear import TILED_TOKENS, Product, way_choice
from tests.support.triton_compile import QUANTIZED, compile_all, overlaps_loads
from tests.support.triton_modes import recording

pytestmark = pytest.mark.slow
ROWS, COLUMNS = 32, 2880  # gpt-oss's width, which no large tile divides


@pytest.fixture(autouse=True)
def no_library_products(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm", mock.MagicMock())


def multiply(capability, form, token_counts, dtype=torch.bfloat16, columns=COLUMNS):
    """By every way that a timing may choose."""
    ops = TritonOps(108, capability=capability)
    linear = ops.prepare_quantized_linear([matrix_of(form, ROWS, columns)], dtype, None, False)
    product = Product(FORMS[form], ROWS, columns, dtype, False, capability)
    for most in token_counts:
        choice, x = way_choice(product, most), torch.empty(most or 257, columns, dtype=dtype)
        for way in choice.candidates:
            ops.choices[choice] = way
            linear.after_norm(x, x[0], 1e-5, x, "silu") if linear.fuses(len(x), True) else linear(x)


def run_experts(capability, form, token_counts, dtype=torch.bfloat16, shuffled=False):
    pair = matrix_of(form, 1024, 512, shuffled=shuffled), matrix_of(form, 512, 512)
    ops = TritonOps(108, capability=capability)
    experts = ops.prepare_quantized_experts([pair], 1, dtype, 0, PLAIN)
    for tokens in token_counts:
        ones = torch.ones(tokens, 1)
        experts(torch.empty(tokens, 512, dtype=dtype), ones.int(), ones)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("form", ["AWQ", "fp8-block"])
def test_every_way_and_the_experts_use_tensor_cores_and_load_ahead(capability, form):
    def run():
        multiply(capability, form, (*TILED_TOKENS, None), columns=4096)
        run_experts(capability, form, (1, 99))

    compiled = compile_all(capability, run)
    unused = set() if (form, capability) == ("fp8-block", 90) else {"_round_inputs"}
    assert {kernel.name for kernel in compiled} >= QUANTIZED - unused | {"_matvec", "_fused_moe"}
    for kernel in compiled:
        if kernel.name in ("_packed_matmul", "_fused_moe"):
            assert "mma" in kernel.asm["ptx"], f"{kernel.name} uses no tensor cores"
            assert overlaps_loads(kernel), kernel.name


@pytest.mark.parametrize(
    ("capability", "form"), [(80, "NVFP4"), (80, "Q5_K"), (80, "W8A8"), (90, "Q6_K"), (90, "Q8_0")]
)
def test_every_other_element_compiles_and_fits(capability, form):
    compile_all(capability, lambda: multiply(capability, form, (64, None)))


def test_float32_and_experts_with_an_order_compile_and_fit():
    def run():
        multiply(80, "Q4_K", (64,), torch.float32)
        run_experts(80, "MXFP4", (1,), torch.float16, shuffled=True)

    compile_all(80, run)


def test_no_other_size_of_batch_compiles_anything():
    ops, dtype = TritonOps(108, capability=90), torch.bfloat16
    for form in ("AWQ", "fp8"):
        table = ops.prepare_quantized_table(matrix_of(form, 4096, 1024), dtype)
        linear = ops.prepare_quantized_linear([matrix_of(form, 4096, 1024)], dtype, None, False)

        def run(token_counts, table=table, linear=linear):
            for tokens in token_counts:
                x = table.embed(torch.zeros(tokens + 1, dtype=torch.int32)[tokens % 2 :][:tokens])
                linear(x), table.project(x)

        with recording(90) as variants, mock.patch.object(torch, "mm"):
            run((*TILED_TOKENS, 257))
            warm = set(variants)
            run((2, 15, 17, 32, 65, 128, 129, 272))
        assert set(variants) == warm
