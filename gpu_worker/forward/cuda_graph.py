"""CUDA graphs for the steps that launching kernels would otherwise hold up.

A step is hundreds of small kernels, and launching them one by one takes the host longer
than the GPU needs to run them. A graph replays them all in one call, but only on the shapes and
addresses it was recorded with. So there is one graph for each of a list of capture sizes, a batch
is padded up to the nearest, and its layout is uploaded to the one input buffer. Kernels read every
length from there: the shape only sizes their grids.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor

from gpu_worker.batch.layout import GraphShape, Layout
from gpu_worker.forward.step import RunStep, Step, StepOutput

# Beyond this, decoding keeps the GPU busy for longer than the launches take.
MAX_DECODE_TOKENS = 512
# Capture sizes for steps with prompt chunks. They can be coarse: they end where the GPU's
# work takes about as long as the launches, so padding spends time that it would have spent waiting.
CHUNKED_TOKENS = (64, 128, 256, 512, 768, 1024, 1536, 2048)
WEIGHT_BOUND_TOKENS = 256  # up to these, a step's time goes to reading weights
TOKENS_PER_CHUNK = 16  # a graph has room for one chunk to this many tokens

# Takes a function and gives one that repeats its device work, without running its Python.
GraphCapture = Callable[[RunStep], RunStep]


class CudaGraphCapture:
    """Its graphs share their scratch memory, so use each output before the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        # PyTorch's default capture stream is one for the whole process, on whichever GPU captured
        # first. And graphs of one stream share cuBLAS's workspace, which the first to go frees.
        self._stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]

    def __call__(self, work: RunStep) -> RunStep:
        work()  # kernels cannot compile, nor libraries start, during a capture
        graph = torch.cuda.CUDAGraph()
        with (
            _no_collection(),
            torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"),
        ):
            output = work()
        if output.logits is not None:
            output = output._replace(logits=_borrowed(output.logits))
        aux = (_borrowed(each.view(torch.uint8)).view(each.dtype) for each in output.states.aux)
        output = output._replace(states=output.states._replace(aux=tuple(aux)))

        def replay() -> StepOutput:
            graph.replay()
            return output

        return replay


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory with no claim on it, so that later graphs can use it too.

    Else each graph would keep logits of its own. The pool holds the memory while any graph lives.
    """
    interface = SimpleNamespace(__cuda_array_interface__=tensor.__cuda_array_interface__)
    return torch.as_tensor(interface, device=tensor.device)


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


def decode_shapes(max_requests: int, max_width: int) -> list[GraphShape]:
    """For steps that only decode, smallest first. Shapes with drafts come in coarser sizes."""
    doubling = [2**power for power in range(MAX_DECODE_TOKENS.bit_length())]
    fine = [*doubling, *range(8, 128, 8), *range(128, MAX_DECODE_TOKENS, 16)]
    sizes = {
        (min(requests, max_requests), width)
        for width in {min(width, max_width) for width in doubling}
        for requests in (fine if width == 1 else doubling)
    }
    shapes = [GraphShape(n * width, n, width, samples=n * width) for n, width in sizes]
    fitting = [shape for shape in shapes if shape.tokens <= MAX_DECODE_TOKENS]
    return sorted(fitting, key=lambda shape: (shape.tokens, shape.width))


def launch_bound_tokens(hidden_size: int) -> int:
    """About how many tokens a GPU takes through a layer while the host launches one.

    An estimate, from 26 * hidden_size^2 operations a token, 500 TFLOPS and 0.2 ms of launches.
    """
    return min(max(2**32 // hidden_size**2, WEIGHT_BOUND_TOKENS), CHUNKED_TOKENS[-1])


def chunked_shapes(
    max_requests: int, max_width: int, max_tokens: int, mixed: bool
) -> list[GraphShape]:
    """For steps with prompt chunks, and if `mixed` with decoding requests too. Smallest first."""
    # Attention splits long contexts by the room for decoding requests, so a few need a small one.
    rooms = (4, 32, max_requests) if mixed else (0,)
    shapes = {
        GraphShape(
            tokens,
            decodes=min(room, max_requests, tokens),
            width=max_width,
            chunks=min(max(tokens // TOKENS_PER_CHUNK, 4), max_requests),
        )
        for tokens in {min(tokens, max_tokens) for tokens in CHUNKED_TOKENS}
        for room in rooms
    }
    most = min(max_requests * max_width, MAX_DECODE_TOKENS)
    return sorted(
        each._replace(samples=min(each.decodes * each.width + each.chunks, each.tokens, most))
        for each in shapes
    )


class GraphRunner:
    def __init__(
        self,
        step: Step,
        record: GraphCapture,
        shapes: Sequence[GraphShape],
        incoming: Tensor | None,
    ) -> None:
        """A batch takes the first of `shapes` that holds it.

        `incoming` is a [most tokens, hidden] buffer, on a stage that is not the first.
        """
        self._request_table = step.table
        self._incoming = incoming
        self._shapes = shapes
        # Largest first, so that the others fit in the scratch memory that it leaves.
        self._graphs = {
            shape: self._capture(step, record, shape) for shape in sorted(shapes, reverse=True)
        }
        self._last: tuple[Layout, Layout, RunStep] | None = None  # as given, padded, and its graph

    def _capture(self, step: Step, record: GraphCapture, shape: GraphShape) -> RunStep:
        table, none = self._request_table, np.zeros(0, np.int32)
        layout = Layout.of(table, none, none, num_decodes=0).padded(table, shape)
        layout.upload(table)  # all padding: it writes no KV and no token
        incoming = None if self._incoming is None else self._incoming[: layout.num_tokens]
        return record(lambda: step(layout, incoming))

    def shape_for(self, layout: Layout) -> GraphShape | None:
        return next((shape for shape in self._shapes if shape.holds(layout)), None)

    def prepare(self, layout: Layout, incoming: Tensor | None) -> RunStep | None:
        """None if no graph holds the batch."""
        if not self._last or self._last[0] is not layout:
            if not (shape := self.shape_for(layout)):
                return None
            self._last = layout, layout.padded(self._request_table, shape), self._graphs[shape]
        _, padded, replay = self._last
        padded.upload(self._request_table)
        if self._incoming is not None and incoming is not None:
            self._incoming[: layout.num_tokens] = incoming
        return replay
