"""An encoder's operations on each backend and in each native build, against the reference."""

from itertools import accumulate

import pytest
import torch

from gpu_worker.kernels import reference
from gpu_worker.kernels.encoder import Packing
from gpu_worker.kernels.pytorch.ops import TorchOps
from tests.support.backends import fastest_ops
from tests.support.kernel_backend import TOLERANCES, Backend
from tests.support.native_builds import BUILDS, native_ops


@pytest.fixture(
    scope="module", params=[*BUILDS, "torch", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def backend(request, tmp_path_factory):
    if request.param == "cuda":
        yield Backend("cuda", fastest_ops(torch.device("cuda")), "cuda")
    elif request.param == "torch":
        yield Backend("torch", TorchOps(), "cpu")
    else:
        with native_ops(request.param, tmp_path_factory) as ops:
            yield Backend("native", ops, "cpu")


@pytest.fixture(params=TOLERANCES, ids=["f32", "f16", "bf16"])
def dtype(request):
    torch.manual_seed(0)
    return request.param


def packing(lengths, device):
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    return Packing(starts, tuple(lengths))


@pytest.mark.parametrize("width", [2, 19, 384])
def test_layer_norm_is_of_the_sum(backend, dtype, width):
    x, residual = backend.random(2, 30, width, dtype=dtype) + torch.arange(width).to(backend.device)
    arguments = residual.to(dtype), *backend.random(2, width, dtype=dtype), 0.01
    expected = reference.layer_norm(x.to(dtype), *arguments)
    backend.assert_close(backend.ops.layer_norm(x.to(dtype), *arguments), expected)


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean(backend):
    x, ones = backend.random(3, 77), torch.ones(77, device=backend.device)
    normed = backend.ops.layer_norm(x.clone(), x * 0 + 1000, ones, ones * 0, 1e-12)
    torch.testing.assert_close(normed, torch.layer_norm(x, [77]), rtol=0, atol=2e-3)


@pytest.mark.parametrize("approximate", [False, True])
def test_each_kind_of_gelu_matches_the_reference(backend, dtype, approximate):
    """In float32 the two kinds are twenty tolerances apart."""
    x = torch.linspace(-12, 12, 7 * 331).view(7, 331).to(backend.device, dtype)
    x[3, :2] = torch.tensor([-6e4, 6e4])
    backend.assert_close(backend.ops.gelu(x.clone(), approximate), reference.gelu(x, approximate))


@pytest.mark.parametrize("first_only", [False, True])
@pytest.mark.parametrize(("heads", "head_dim"), [(1, 2), (3, 26), (2, 64)])
def test_a_text_attends_to_all_of_itself_and_to_no_other(
    backend, dtype, heads, head_dim, first_only
):
    lengths = [1, 5, 128, 33, 300, 2]
    queries, keys, values = backend.random(sum(lengths), 3, heads, head_dim, dtype=dtype).unbind(1)
    keys[1:6] = values[1:6] = torch.nan  # of the second text
    counts = [1] * len(lengths) if first_only else lengths
    rows = packing(counts, backend.device), packing(lengths, backend.device)
    arguments = 3 * queries[: sum(counts)], keys, values, *rows
    out, expected = (
        backend.ops.encoder_attention(*arguments),
        reference.encoder_attention(*arguments),
    )
    others = [0, *range(sum(counts[:2]), sum(counts))]
    backend.assert_close(out[others], expected[others])
    assert out[1].isnan().all()


def test_a_texts_bits_depend_on_no_batch(backend, dtype):
    if backend.name != "native":
        pytest.skip("only the native kernels promise it")
    attend, parts = backend.ops.encoder_attention, backend.random(3, 300, 2, 32, dtype=dtype)
    crowd, alone = packing([7, 290, 3], "cpu"), packing([290], "cpu")
    expected = attend(*parts, crowd, crowd)[7:297]
    assert torch.equal(attend(*parts[:, 7:297], alone, alone), expected)
    first = attend(parts[0, 7:8], *parts[1:, 7:297], packing([1], "cpu"), alone)
    assert torch.equal(first, expected[:1])
