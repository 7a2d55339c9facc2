"""PyTorch's own fused attention, for a prompt chunk with nothing cached before it.

It cannot read a paged cache, so the chunk's keys and values are first copied out of their slots.
So they have been rounded as those of any later chunk's context are.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_worker.kernels.gpu.flash import AttentionCall, Heads
from gpu_worker.kernels.kv_float8 import widen
from gpu_worker.kernels.ops import AttentionSpec


@dataclass(frozen=True, slots=True)
class TorchPrefill:
    """A `PrefillBackend`."""

    kernel: str  # a member of `SDPBackend`
    shortest: int
    padded_to: int | None = None  # the one length that the kernel is ever given

    @property
    def timed_at(self) -> tuple[int, ...]:
        """With the most padding, or else at a short length and a long one."""
        return (self.shortest,) if self.padded_to else (self.shortest, 4 * self.shortest)

    def supports(self, heads: Heads) -> bool:
        return heads.dtype.itemsize == 2 and heads.head_dim % 8 == 0 and heads.head_dim <= 256

    def takes(self, tokens: int, context: int, spec: AttentionSpec) -> bool:
        plain = spec.softcap is None and spec.sinks is None and tokens <= (spec.window or tokens)
        return plain and self.shortest <= tokens == context <= (self.padded_to or tokens)

    def __call__(self, call: AttentionCall, tokens: slice) -> None:
        queries, cache = call.queries[tokens], call.cache
        count, length = len(queries), self.padded_to or len(queries)
        if length > count:
            queries = F.pad(queries, (0, 0, 0, 0, 0, length - count))

        def places() -> tuple[Tensor, Tensor]:
            # Padding repeats the last key. No real query sees it, but it must not be NaN.
            own = call.batch.slot_mapping[tokens]
            slots = torch.cat((own, own[-1:].expand(length - count)))
            return slots // cache.block_size, slots % cache.block_size

        blocks, offsets = call.batch.once(("places", tokens.start, length), places)
        # Indexing copies one element at a time, so it is given the widest.
        keys, values = (
            stored.view(torch.int64)[blocks, :, offsets].view(stored.dtype)
            for stored in (cache.keys, cache.values)
        )
        if cache.scales is not None:
            keys = widen(keys, cache.scales[0, :, None]).to(queries.dtype)
            values = widen(values, cache.scales[1, :, None]).to(queries.dtype)
        q, k, v = (each[None].transpose(1, 2) for each in (queries, keys, values))
        with sdpa_kernel(getattr(SDPBackend, self.kernel)):
            result = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=call.spec.scale, enable_gqa=True
            )
        call.out[tokens] = result[0].transpose(0, 1)[:count]


# A shorter chunk does not repay the copies and the launches.
FLASH = TorchPrefill("FLASH_ATTENTION", 1024)
# cuDNN compiles a kernel for each length that it meets, so it gets few, and chunks that nearly
# fill one. The longest is the first chunk of a long prompt under the default budget.
CUDNN = tuple(TorchPrefill("CUDNN_ATTENTION", n - n // 16, n) for n in (2048, 4096, 8192))
