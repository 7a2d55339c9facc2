import pytest
import torch

from gpu_worker.kernels import noise
from tests.support.marks import triton_only
from tests.support.paged import make_metadata

pytest.importorskip("triton")

import triton
import triton.language as tl

from gpu_worker.kernels.gpu.sampling import gumbel, random_bits

pytestmark = triton_only


@triton.jit
def write_bits(seeds, choices, positions, tokens, out, COUNT: tl.constexpr):
    row, index = tl.program_id(0), tl.arange(0, COUNT)
    seed, choice, position = tl.load(seeds + row), tl.load(choices + row), tl.load(positions + row)
    bits = random_bits(seed, choice, position, tl.load(tokens + index))
    tl.store(out + row * COUNT + index, bits.to(tl.int32))


@triton.jit
def write_gumbel(bits, out, COUNT: tl.constexpr):
    index = tl.arange(0, COUNT)
    tl.store(out + index, gumbel(tl.load(bits + index).to(tl.uint32)))


def test_triton_and_pytorch_hash_to_identical_bits(backend):
    seeds, positions = [0, 1, -1, 2**63 - 1, -(2**63)], [0, 1, 9, 2**31 - 1, 4]
    metadata = make_metadata(5, backend.device, seeds=seeds, choices=range(5), positions=positions)
    tokens = torch.arange(1024, dtype=torch.int32, device=backend.device) * 257
    keys = (metadata.seeds, metadata.choices, metadata.positions)
    out = tokens.new_empty(5, 1024)
    write_bits[(5,)](*keys, tokens, out, 1024)
    assert torch.equal(out.cpu(), noise.random_bits(*(each.cpu() for each in (*keys, tokens))))


def test_triton_and_pytorch_turn_bits_into_the_same_noise(backend):
    bits = torch.logspace(0, 31, 1024, base=2, dtype=torch.float64).sub(1).int().to(backend.device)
    out = torch.empty(1024, device=backend.device)
    write_gumbel[(1,)](bits, out, 1024)
    torch.testing.assert_close(out, noise.gumbel(bits), rtol=0, atol=4e-6)
