"""Expert parallelism under data-parallel attention: tokens travel to their experts and back.

Each attention rank has tokens of its own, and some of a layer's experts. It *dispatches* a token to
the ranks that hold its chosen experts, each of those returns its weighted sum, and the token's own
rank *combines* the sums in rank order. So no bit depends on the batch, or on where the token lives.

Which rank a token needs is known only on the device. A CPU can look, and sends just what is needed.
A GPU would have to be waited for, so it sends every token to every rank in a size that all have
worked out from the plan. A rank computes only its own experts either way.

Under tensor parallelism a rank exchanges with those at its place in the other tensor groups. What
it gets is then a partial result, which its tensor group sums like any other.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from gpu_worker.distributed.group import Group
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.host_call import on_host
from gpu_worker.kernels.ops import Experts

# From all ranks together. A larger padded exchange takes several rounds, which bounds its memory.
MAX_RECEIVED_TOKENS = 16384
_NO_EXPERT = -1


class AllToAllExperts:
    """One layer's experts on all attention ranks. Every rank must call it once in every step."""

    def __init__(
        self, own: Experts, group: Group, count: int, top_k: int, no_tokens: Tensor
    ) -> None:
        """`no_tokens` is [0, hidden], of the activations' dtype and on their device."""
        self._own, self._group = own, group
        held = [group.experts_of(count, dp_rank) for dp_rank in range(group.dp_size)]
        # Each is [ranks, 1, 1].
        self._starts = torch.tensor([each.start for each in held])[:, None, None]
        self._stops = torch.tensor([each.stop for each in held])[:, None, None]
        no_choices = no_tokens.new_empty(0, top_k, dtype=torch.float32)
        self._nothing = no_tokens, no_choices.int(), no_choices
        self._top_k = top_k

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor, batch: ForwardBatch) -> Tensor:
        """As `Experts`."""
        if not self._group.pads_exchange:
            return on_host(self._routed, x, x.shape[1], beside=(ids, weights))
        padding = batch.once("padding", lambda: batch.slot_mapping[:, None] < 0)
        ids = ids.masked_fill(padding, _NO_EXPERT)
        return self._padded(x, ids, weights, max(len(x), batch.most_tokens))

    def serve(self, most_tokens: int) -> None:
        """Take part in a step in which this rank has no tokens."""
        if self._group.pads_exchange:
            self._padded(*self._nothing, most_tokens)
        else:
            self._routed(*self._nothing)

    def _routed(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        group = self._group
        needs = ((ids >= self._starts) & (ids < self._stops)).any(dim=2)  # [ranks, tokens]
        tokens, counts = needs.nonzero()[:, 1], needs.sum(dim=1)
        sent, received = counts.tolist(), group.all_to_all(counts).tolist()
        arrived = group.all_to_all(_pack(x, ids, weights)[tokens], sent, received)
        sums = self._compute(arrived) if len(arrived) else self._nothing[0]
        returned = group.all_to_all(sums, received, sent)
        total = torch.zeros(x.shape, dtype=torch.float32)
        for rows, part in zip(torch.split(tokens, sent), torch.split(returned, sent), strict=True):
            total[rows] += part
        return total.to(x.dtype)

    def _padded(self, x: Tensor, ids: Tensor, weights: Tensor, tokens: int) -> Tensor:
        group, packed, totals = self._group, _pack(x, ids, weights), []
        if tokens > len(x):  # bytes of all ones make ids of _NO_EXPERT
            packed = F.pad(packed, (0, 0, 0, tokens - len(x)), value=255)
        for part in torch.split(packed, round_tokens(group.dp_size)):
            returned = group.all_to_all(self._compute(group.all_gather_rows(part)))
            totals.append(returned.view(group.dp_size, len(part), -1).sum(dim=0))
        return (torch.cat(totals) if len(totals) > 1 else totals[0])[: len(x)]

    def _compute(self, packed: Tensor) -> Tensor:
        size = 4 * self._top_k
        parts = packed.tensor_split([size, 2 * size], dim=1)
        ids, weights, x = (part.clone(memory_format=torch.contiguous_format) for part in parts)
        dtype = self._nothing[0].dtype
        return self._own(x.view(dtype), ids.view(torch.int32), weights.view(torch.float32))


def _pack(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """A row of bytes for each token, so that one collective carries all three."""
    return torch.cat([each.view(torch.uint8) for each in (ids.int(), weights.float(), x)], dim=1)


def round_tokens(dp_size: int) -> int:
    """The most that each rank sends in one round of a padded exchange."""
    return max(1, MAX_RECEIVED_TOKENS // dp_size)


def routed_bytes(dp_size: int, step_tokens: int, hidden_size: int) -> int:
    """The most memory that a routed exchange takes, which is if every token needs every rank."""
    copies = 5  # sent, arrived, unpacked, summed and returned
    return copies * dp_size * step_tokens * hidden_size * 4 if dp_size > 1 else 0
