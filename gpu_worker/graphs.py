"""CUDA graphs for batches that only decode.

A forward pass is hundreds of small kernels, and launching them one by one takes the host longer
than the GPU needs to run them. A graph replays them all in one call, but only on the shapes and
addresses it was recorded with. So there is one graph for each of a ladder of shapes, a batch is
padded up to the nearest, and its indices are copied into that graph's own buffer.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpu_worker.layout import Layout
from gpu_worker.rows import Rows
from gpu_worker.transfer import pack, unpack

# Beyond this the GPU is busy for longer than the launches take.
MAX_GRAPH_TOKENS = 512

Compute = Callable[[Layout, Sequence[Tensor], Tensor | None], Tensor]
Recording = Callable[[], Tensor]
# Takes a function and gives one that repeats its device work, without running its Python.
Recorder = Callable[[Recording], Recording]


class CudaRecorder:
    """Its graphs share their scratch memory, so use each output before the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # PyTorch's default capture stream is one for the whole process, on whichever GPU captured
        # first. And graphs of one stream share cuBLAS's workspace, which the first to go frees.
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, work: Recording) -> Recording:
        work()  # kernels cannot compile, nor libraries start, during a capture
        graph = torch.cuda.CUDAGraph()
        with (
            _no_collection(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold an older graph, and destroying one would break the capture under way."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def graph_shapes(max_requests: int, max_width: int) -> list[tuple[int, int]]:
    """(requests, tokens a request), smallest first. Shapes with drafts get a coarser ladder."""
    doubling = [2**power for power in range(MAX_GRAPH_TOKENS.bit_length())]
    fine = [*doubling, *range(8, 128, 8), *range(128, MAX_GRAPH_TOKENS, 16)]
    shapes = {
        (min(requests, max_requests), width)
        for width in {min(width, max_width) for width in doubling}
        for requests in (fine if width == 1 else doubling)
    }
    fitting = [shape for shape in shapes if shape[0] * shape[1] <= MAX_GRAPH_TOKENS]
    return sorted(fitting, key=lambda shape: (shape[0] * shape[1], shape[1]))


@dataclass(frozen=True, slots=True)
class _Graph:
    inputs: Tensor  # the packed indices that it reads
    replay: Recording


class Graphs:
    def __init__(
        self,
        tables: Rows,
        compute: Compute,
        record: Recorder,
        max_width: int,
        incoming: Tensor | None,
    ) -> None:
        """`incoming` is a [MAX_GRAPH_TOKENS, hidden] buffer, on a stage that is not the first."""
        self._tables = tables
        self._incoming = incoming
        self._shapes = graph_shapes(tables.count, max_width)
        # Largest first, so that the others fit in the scratch memory that it leaves.
        self._graphs = {
            shape: self._capture(compute, record, *shape) for shape in reversed(self._shapes)
        }

    def _capture(self, compute: Compute, record: Recorder, requests: int, width: int) -> _Graph:
        none = np.zeros(0, np.int32)
        empty = Layout(
            rows=none,
            offsets=none,
            lens=none,
            num_tokens=0,
            num_decodes=0,
            max_decode_len=1,
            max_context=0,
        )
        layout = empty.padded(self._tables, requests, width)  # all padding: it writes no KV
        arrays = layout.indices(self._tables)
        inputs = pack(arrays, self._tables.device).to(self._tables.device)
        indices = unpack(inputs, arrays)
        incoming = None if self._incoming is None else self._incoming[: layout.num_tokens]
        return _Graph(inputs, record(lambda: compute(layout, indices, incoming)))

    def shape_for(self, layout: Layout) -> tuple[int, int] | None:
        """The smallest graph that holds the batch, if any does."""
        if layout.num_decodes == len(layout.rows):
            for requests, width in self._shapes:
                if requests >= layout.num_decodes and width >= layout.max_decode_len:
                    return requests, width
        return None

    def replay(self, shape: tuple[int, int], layout: Layout, incoming: Tensor | None) -> Tensor:
        graph = self._graphs[shape]
        arrays = layout.padded(self._tables, *shape).indices(self._tables)
        graph.inputs.copy_(pack(arrays, self._tables.device), non_blocking=True)
        if self._incoming is not None and incoming is not None:
            self._incoming[: layout.num_tokens] = incoming
        return graph.replay()[: layout.num_tokens]
