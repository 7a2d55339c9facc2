"""The request table: a row of tokens, position, blocks and settings for each running request.

It is kept on the device. A step reads its inputs there and writes its samples back, so the next can
be launched before the host has seen them. The host follows along with counts alone. It cannot know
how many drafts a step in flight will accept, so it keeps bounds on each position, not the value.

The whole table is one run of 32-bit words. So whatever the host changes in it is a list of words,
which goes up with the next step's inputs, and that step's first kernel puts them in place.
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.input_buffer import MAX_WRITES, InputBuffer
from gpu_worker.kernels.step import (
    LOGPROB_COLUMNS,
    Results,
    StepOps,
    TableTensors,
    join_settings,
    settings_shapes,
)
from gpu_worker.kv_cache.tables import SPAN, SplitTables
from gpu_worker.platform.copies import Array, packed_zeros, to_device
from octavo_core.protocol.plan import MAX_PLAN_STEPS, NewRequest, Plan
from octavo_core.protocol.replica import ReplicaSpec


class RowState(Protocol):
    """A part of the runner that keeps something of its own for each row."""

    def admit(self, new_request: NewRequest) -> None:
        """Take up a request, and forget whatever its row held."""

    def release(self, row: int) -> None:
        """Let go of what the row's request held. No later plan will name it."""


class RequestTable:
    def __init__(
        self,
        spec: ReplicaSpec,
        ops: StepOps,
        device: torch.device,
        split: SplitTables | None = None,
    ) -> None:
        self.count = count = spec.max_num_seqs
        self.max_len = max_len = spec.model.max_model_len
        self._split, span = split, SPAN if split else 1
        self.block_size = spec.model.block_size // span  # as the kernels see it
        self.width = 1 + spec.spec_tokens  # the most samples that a row has in a step
        self.generates = spec.model.pooling is None  # or else no row ever samples
        self.ops = ops
        self.device = device
        self.spare = count  # one more row, never admitted, for padding to point at
        self._adapts = spec.max_loras > 0

        groups = split.count if split else len(spec.kv_groups)
        self._allocate(groups, -(-max_len // spec.model.block_size) * span, spec.model.vocab_size)

        # A graph has room for every row among its decoding requests, and again among its chunks.
        self.inputs = InputBuffer(2 * count, count * self.width, device)
        results = count * max(self.width, MAX_PLAN_STEPS)
        self.results = Results(
            torch.zeros(results, dtype=torch.int32, device=device),
            torch.zeros(results, LOGPROB_COLUMNS, dtype=torch.float32, device=device),
        )

        self.prompt_lens = np.zeros(count, np.int32)
        self.uncomputed = np.zeros(count, np.int32)  # known tokens without KV; 1 while decoding
        self.min_computed = np.zeros(count, np.int32)  # bounds on `computed`
        self.max_computed = np.zeros(count, np.int32)
        self.generations = np.zeros(count, np.int64)  # tells a row's request from the one before

    def _allocate(self, groups: int, blocks: int, vocab_size: int) -> None:
        """The table's memory, and each of its tensors as a view of that."""
        rows = self.count + 1
        own = [(rows, self.max_len), (rows,), (rows,), (groups, rows, blocks), (rows,), (rows,)]
        shapes = [np.empty(shape, np.int32) for shape in own] + settings_shapes(rows, vocab_size)
        memory, tensors = packed_zeros(shapes, self.device)
        self.memory = memory.view(torch.int32)
        self.tensors = TableTensors(*tensors[: len(own) - 1])
        self.tokens, self.computed, self.drafted, self.block_tables, self.rope_shifts = self.tensors
        self.adapter_slots = tensors[len(own) - 1]  # counted from 1, and 0 for the base model
        self.settings = join_settings(tensors[len(own) :])
        # A drafter reads an image's placeholders as text, so its positions never shift.
        self.unshifted = self.tensors._replace(rope_shifts=torch.zeros_like(self.rope_shifts))

    def apply(self, plan: Plan) -> None:
        """Take in a plan's new requests and blocks."""
        if plan.new_requests:
            self._admit(list(plan.new_requests))
        if len(plan.block_ids):
            blocks = plan.block_groups, plan.block_rows, plan.block_columns, plan.block_ids
            *places, ids = self._split.translate(*blocks) if self._split else blocks
            self.put(self.block_tables, np.ravel_multi_index(places, self.block_tables.shape), ids)

    def released_by(self, plan: Plan) -> Sequence[int]:
        """A scheduler's first plan releases every row, since the one before may have died."""
        return plan.released_rows.tolist() if plan.number else range(len(self.generations))

    def _admit(self, new_requests: list[NewRequest]) -> None:
        admitted = np.array([new_request.row for new_request in new_requests])
        cached = np.array([new_request.computed for new_request in new_requests], np.int32)
        self.put(self.computed, admitted, cached)
        if self._adapts:
            slots = [-1 if new.adapter_slot is None else new.adapter_slot for new in new_requests]
            self.put(self.adapter_slots, admitted, np.array(slots, np.int32) + 1)
        for new_request in new_requests:
            self.put_row(self.tokens, new_request.row, new_request.token_ids)
            self.prompt_lens[new_request.row] = new_request.prompt_len
            self.uncomputed[new_request.row] = len(new_request.token_ids) - new_request.computed
        self.min_computed[admitted] = self.max_computed[admitted] = cached
        self.generations[admitted] += 1

    def put(self, tensor: Tensor, places: Array, words: Array) -> None:
        """Queue changes to one of its tensors. `places` count words from that tensor's start."""
        indices = places.astype(np.int64) + tensor.storage_offset() * tensor.itemsize // 4
        while len(words) > (room := MAX_WRITES - self.inputs.queued):
            self.inputs.queue(indices[:room], words[:room])
            self.flush()
            indices, words = indices[room:], words[room:]
        self.inputs.queue(indices, words)

    def put_row(self, tensor: Tensor, row: int, values: Array) -> None:
        """Queue the first values of one row. They must have the tensor's type."""
        width = tensor.shape[1]
        if len(values) > width:
            raise ValueError(f"A row of the request table holds {width} values, not {len(values)}")
        self.put(tensor, np.arange(row * width, row * width + len(values)), values.view(np.int32))

    def flush(self) -> None:
        """Make the queued changes now, for whatever reads the table outside a step."""
        if self.inputs.queued:
            self.inputs.upload()
            self.ops.apply_writes(self.memory, self.inputs.writes)

    def check_room(self, rows: Array, tokens: Array) -> None:
        """Kernels check no index, so refuse a plan whose tokens would leave their rows."""
        if (self.max_computed.take(rows) + tokens).max(initial=0) <= self.max_len:
            return
        known = self.min_computed
        if self.computed.is_cpu:
            self.flush()
            known = self.computed.numpy()
        if (known[rows] + tokens).max() > self.max_len:
            raise IndexError(f"A step passes the context of {self.max_len} tokens")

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
