"""The noise behind every random choice: a hash of (seed, choice, position, token id).

The token with the largest `logit / temperature + noise` is an exact draw from the softmax when
the noise is Gumbel (the Gumbel-max trick). Since this noise is hashed and not drawn from a
stream, batching, preemption, failover and speculation cannot change it.

Each row gets a 64-bit key from SplitMix64's mixer, and each token two rounds of MurmurHash3's
32-bit mixer, half of the key going into each. `gpu/sampling.py` computes the same bits.
"""

import torch
from torch import Tensor

# PyTorch has no arithmetic on unsigned integers, so these are the signed spellings.
GOLDEN_64 = 0x9E3779B97F4A7C15 - 2**64
MULTIPLIERS_64 = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
MULTIPLIERS_32 = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)
BELOW_ONE = 1 - 2**-24  # the largest float32 that is
MAX_TEMPERATURE = 1e30  # as flat as any higher one, and its product with the noise is finite


def gumbel_noise(seeds: Tensor, choices: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """[rows, n] float32, for int32 `tokens` of [n] or [rows, n]."""
    return gumbel(random_bits(seeds, choices, positions, tokens))


def random_bits(seeds: Tensor, choices: Tensor, positions: Tensor, tokens: Tensor) -> Tensor:
    """31 random bits for each row and token, as int32."""
    counters = (choices.long() << 32) | positions.long()
    keys = _mix_64(_mix_64(seeds + GOLDEN_64) + counters * GOLDEN_64)[:, None]
    bits = _mix_32(tokens ^ keys.int())
    return _mix_32(bits.add_((keys >> 32).int())).bitwise_and_(0x7FFFFFFF)


def gumbel(bits: Tensor) -> Tensor:
    """Finite Gumbel noise from 31 bits.

    An unlikely token wins only on very large noise, so that tail must be exact. Floats are dense
    near 0 and sparse near 1, hence -log(-log(1 - u)) in place of the usual -log(-log(u)).
    """
    uniform = bits.float().add_(0.5).mul_(2**-31).clamp_(max=BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _mix_64(x: Tensor) -> Tensor:
    x = _fold(x, 30).mul_(MULTIPLIERS_64[0])
    x = _fold(x, 27).mul_(MULTIPLIERS_64[1])
    return _fold(x, 31)


def _mix_32(x: Tensor) -> Tensor:
    x = _fold(x, 16).mul_(MULTIPLIERS_32[0])
    x = _fold(x, 13).mul_(MULTIPLIERS_32[1])
    return _fold(x, 16)


def _fold(x: Tensor, shift: int) -> Tensor:
    """x ^= x >> shift, in place, as if x were unsigned."""
    low_bits = (1 << (torch.iinfo(x.dtype).bits - shift)) - 1
    return x.bitwise_xor_((x >> shift).bitwise_and_(low_bits))
