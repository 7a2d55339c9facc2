"""A CPU's counterpart of the CUDA graph: the step is recorded once, and replayed by C.

One native call reads the batch from the request table, runs the layers, applies the LM head to the
tokens that are sampled, and writes the chosen tokens back. It returns to Python only at a
collective. A step whose logits the host must see replays just the layers.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.layout import Layout
from gpu_worker.batch.request_table import RequestTable
from gpu_worker.kernels.forward_batch import ForwardBatch
from gpu_worker.kernels.native.ops import NativeOps
from gpu_worker.kernels.native.recording import Buffers, Recording, RowCount
from gpu_worker.kernels.native.structs import Fields
from gpu_worker.models.model import ForwardOutput
from gpu_worker.platform.copies import Array


class NativeReplay:
    def __init__(
        self,
        ops: NativeOps,
        table: RequestTable,
        forward: Callable[[ForwardBatch, Tensor | None], ForwardOutput],
        max_tokens: int,
        incoming: Tensor | None,
    ) -> None:
        """`incoming` is a [max_tokens, hidden] buffer, on a stage that is not the first."""
        self._ops, self._table, self._incoming = ops, table, incoming
        self._recording = Recording(ops.launcher, Buffers())
        self._requests, self._tokens = RowCount(table.count), RowCount(max_tokens)
        self._layout = np.zeros((3, table.count), np.int32)  # rows, offsets and lens
        self._token_rows = _ints(max_tokens)
        self._batch = _blank_batch(table, max_tokens)
        with self._recording.record(self._requests):
            for group in range(len(table.block_tables)):
                self._build_batch(group)
        with self._recording.record(self._tokens):
            self._output = forward(self._batch, incoming)
        self._layers = self._recording.program()

    def add_sampling(
        self, head: Callable[[Tensor], Tensor], settings: Mapping[str, Array], max_samples: int
    ) -> None:
        """Record the rest of the step. `settings` are the sampler's own arrays, by row."""
        self._samples = RowCount(max_samples)
        self._sampled_tokens, self._token_ids = np.zeros((2, max_samples), np.int32)
        by_row = {name: torch.from_numpy(array) for name, array in settings.items()}
        with self._recording.record(self._samples):
            sampled_tokens = torch.from_numpy(self._sampled_tokens)
            self.logits = head(self._ops.embed(self._output.hidden, sampled_tokens))
            self._ops.launcher.launch(
                "choose",
                max_samples,
                logits=self.logits,
                table=_table_fields(self._table, 0),
                penalties=by_row.pop("penalties"),
                settings=by_row,
                sampled_tokens=sampled_tokens,
                token_rows=self._token_rows,
                positions=self._batch.positions,
                token_ids=torch.from_numpy(self._token_ids),
            )
        self._step = self._recording.program()

    def run(self, layout: Layout, incoming: Tensor | None) -> ForwardOutput:
        self._load(layout, incoming)
        self._layers()
        return self._output.head(layout.num_tokens)

    def run_and_choose(
        self, layout: Layout, incoming: Tensor | None, sampled_tokens: Array
    ) -> tuple[ForwardOutput, Array]:
        """Also choose the token that follows each of these tokens of the batch."""
        self._load(layout, incoming)
        samples = self._samples.now.value = len(sampled_tokens)
        self._sampled_tokens[:samples] = sampled_tokens
        self._step()
        return self._output.head(layout.num_tokens), self._token_ids[:samples].copy()

    def _load(self, layout: Layout, incoming: Tensor | None) -> None:
        if layout.num_tokens > self._tokens.most:
            raise IndexError(f"A step has more than its budget of {self._tokens.most} tokens")
        if layout.max_context == self._table.max_len:  # C checks no index
            ends = self._table.computed.numpy()[layout.rows] + layout.offsets + layout.lens
            if ends.max() > self._table.max_len:
                raise IndexError(f"A step passes the context of {self._table.max_len} tokens")
        requests = self._requests.now.value = len(layout.rows)
        self._tokens.now.value = layout.num_tokens
        self._layout[:, :requests] = layout.rows, layout.offsets, layout.lens
        if self._incoming is not None and incoming is not None:
            self._incoming[: layout.num_tokens] = incoming

    def _build_batch(self, group: int) -> None:
        batch = self._batch.for_group(group)
        rows, offsets, lens = map(torch.from_numpy, self._layout)
        outputs = "token_ids positions slot_mapping query_start_loc seq_lens block_tables"
        self._ops.launcher.launch(
            "build_batch",
            self._table.count,
            table=_table_fields(self._table, group),
            rows=rows,
            offsets=offsets,
            lens=lens,
            token_rows=self._token_rows,
            **{name: getattr(batch, name) for name in outputs.split()},
        )


def _table_fields(table: RequestTable, group: int) -> Fields:
    return {
        "tokens": table.tokens,
        "max_len": table.max_len,
        "computed": table.computed,
        "prompt_lens": torch.from_numpy(table.prompt_lens),
        "block_tables": table.block_tables[group],
        "max_blocks": table.block_tables.shape[2],
        "block_size": table.block_size,
    }


def _blank_batch(table: RequestTable, tokens: int) -> ForwardBatch:
    """Room for the largest batch. The native kernels read none of the host's counts."""
    groups, _, blocks = table.block_tables.shape
    first, *others = [(_ints(tokens).long(), _ints(table.count, blocks)) for _ in range(groups)]
    return ForwardBatch(
        token_ids=_ints(tokens),
        positions=_ints(tokens),
        slot_mapping=first[0],
        query_start_loc=_ints(table.count + 1),
        seq_lens=_ints(table.count),
        block_tables=first[1],
        other_groups=tuple(others),
        num_decodes=0,
        decode_tokens=0,
        max_decode_len=1,
        prefill_lens=(tokens,),
        max_context=table.max_len,
        bounds_only=True,
    )


def _ints(*shape: int) -> Tensor:
    return torch.from_numpy(np.zeros(shape, np.int32))  # NumPy's zeros cost no memory until used
