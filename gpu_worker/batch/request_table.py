"""The request table: a row of tokens, position and block tables for each running request.

It is kept on the device. A step reads its inputs there and writes its samples back, so the next can
be launched before the host has seen them. The host follows along with counts alone. It cannot know
how many drafts a step in flight will accept, so it keeps bounds on each position, not the value.
"""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gpu_worker.platform.copies import Array, to_device
from octavo_core.protocol.plan import NewRequest, Plan


class RowState(Protocol):
    """A part of the runner that keeps something of its own for each row."""

    def admit(self, new_request: NewRequest) -> None:
        """Take up a request, and forget whatever its row held."""

    def release(self, row: int) -> None:
        """Let go of what the row's request held. No later plan will name it."""


class RequestTable:
    def __init__(
        self, count: int, max_len: int, block_size: int, device: torch.device, kv_groups: int = 1
    ) -> None:
        self.count = count
        self.max_len = max_len
        self.block_size = block_size
        self.device = device
        self.spare = count  # one more row, never admitted, for padding to point at

        # Whatever lies past a row's known tokens is stale, but always a valid token id.
        self.tokens = self._table(count + 1, max_len)
        self.computed = self._table(count + 1)  # tokens with KV: the position of the next input
        self.block_tables = self._table(kv_groups, count + 1, -(-max_len // block_size))

        self.prompt_lens = np.zeros(count, np.int32)
        self.uncomputed = np.zeros(count, np.int32)  # known tokens without KV; 1 while decoding
        self.min_computed = np.zeros(count, np.int32)  # bounds on `computed`
        self.max_computed = np.zeros(count, np.int32)
        self.generations = np.zeros(count, np.int64)  # tells a row's request from the one before

    def _table(self, *shape: int) -> Tensor:
        # NumPy's zeros cost no memory until they are written.
        return torch.from_numpy(np.zeros(shape, np.int32)).to(self.device)

    def apply(self, plan: Plan) -> None:
        """Take in a plan's new requests and blocks."""
        if plan.new_requests:
            self._admit(list(plan.new_requests))
        if len(plan.block_ids):
            # One int64 index: PyTorch would launch a kernel to widen each of three.
            places = (plan.block_groups, plan.block_rows, plan.block_columns)
            flat = np.ravel_multi_index(places, self.block_tables.shape)
            index, block_ids = to_device([flat, plan.block_ids], self.device)
            self.block_tables.view(-1)[index] = block_ids

    def _admit(self, new_requests: list[NewRequest]) -> None:
        admitted = np.array([new_request.row for new_request in new_requests])
        cached = np.array([new_request.computed for new_request in new_requests], np.int32)
        prompts = [new_request.token_ids for new_request in new_requests]
        rows, computed, *token_ids = to_device([admitted, cached, *prompts], self.device)
        self.computed[rows] = computed
        for new_request, known in zip(new_requests, token_ids, strict=True):
            self.tokens[new_request.row, : len(known)] = known
            self.prompt_lens[new_request.row] = new_request.prompt_len
            self.uncomputed[new_request.row] = len(known) - new_request.computed
        self.min_computed[admitted] = self.max_computed[admitted] = cached
        self.generations[admitted] += 1

    def advance(self, rows: Array, counts: Array, drafts: Array) -> None:
        """Count a step's known tokens as computed. Its drafts count only once accepted."""
        if self.computed.is_cpu:  # a step leaves the caches cold, and NumPy's code is the shorter
            self.computed.numpy()[rows] += counts
        else:
            self.computed.index_add_(0, *to_device([rows, counts], self.device))
        self.uncomputed[rows] = np.maximum(self.uncomputed[rows] - counts, 1)
        self.min_computed[rows] += counts
        self.max_computed[rows] += counts + drafts

    def record_accepted(
        self, rows: Array, generations: Array, drafts: Array, accepted: Array
    ) -> None:
        """Tighten the bounds, now that the host has learnt how a step's drafts fared."""
        same = self.generations[rows] == generations
        self.min_computed[rows] += same * accepted
        self.max_computed[rows] -= same * (drafts - accepted)

    def write(self, rows: Array, offsets: Array, token_ids: Tensor) -> None:
        """Put tokens at these offsets from each row's next input."""
        device_rows, device_offsets = to_device([rows, offsets], self.device)
        self.tokens[device_rows, self.computed[device_rows] + device_offsets] = token_ids

    def longest(self, rows: Array, beyond: Array | int) -> int:
        """An upper bound on `computed + beyond` over these rows."""
        return min(int((self.max_computed[rows] + beyond).max(initial=0)), self.max_len)
