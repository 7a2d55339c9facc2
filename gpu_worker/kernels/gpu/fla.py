"""The delta rule over a long prompt chunk, from flash-linear-attention (the `fla-core` package).

It takes 64 tokens at a time as matrix products. It knows nothing of slots or of undoing drafts, so
it is handed a copy of one request's state. Its kernels time their own tiles at their first call,
which is the trial at start-up, and no length makes them compile again.
"""

from dataclasses import dataclass, field
from importlib import metadata

import torch
from torch import Tensor

from gpu_worker.kernels.delta_net import DeltaNetShape


def _installed() -> str | None:
    try:
        return metadata.version("fla-core")
    except metadata.PackageNotFoundError:
        return None


@dataclass(frozen=True, slots=True)
class ChunkedRule:
    shortest: int = 512  # fewer tokens do not repay its launches and copies
    version: str | None = field(default_factory=_installed)  # so that another is timed afresh

    def __call__(
        self,
        shape: DeltaNetShape,
        mixed: Tensor,
        strengths: Tensor,
        state: Tensor,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """What the queries read, [tokens, value_heads, value_dim], and the state after them."""
        if not self.version:
            raise ImportError('fla-core is not installed; `pip install ".[gpu]"` adds it')
        # Imported late: it takes seconds, and asks the driver about the current device.
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        def copy(x: Tensor, kind: torch.dtype = dtype) -> Tensor:
            """Always a new tensor, since its kernels are compiled for an address's alignment."""
            return x[None].to(kind, copy=True, memory_format=torch.contiguous_format)

        keys = shape.key_heads * shape.key_dim
        q, k, v = mixed.split_with_sizes([keys, keys, shape.outputs], dim=1)
        read, after = chunk_gated_delta_rule(
            copy(torch.unflatten(q, 1, (-1, shape.key_dim))),
            copy(torch.unflatten(k, 1, (-1, shape.key_dim))),
            copy(torch.unflatten(v, 1, (-1, shape.value_dim))),
            beta=copy(strengths[:, 0], torch.float32),
            g=copy(strengths[:, 1], torch.float32),
            initial_state=state[None],
            output_final_state=True,
            state_v_first=True,
        )
        return read[0], after[0]
