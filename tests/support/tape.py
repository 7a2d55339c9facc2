"""A fake of CUDA graphs on a CPU.

Like a graph, a tape holds kernels and no Python: each with the very tensors, numbers and grid that
it was given at capture. So a replay sees new values only through those tensors, and work that
depends on anything else gives a wrong answer here as it would on a GPU.
"""

import sys
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import torch
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves

from gpu_worker.kernels.pytorch.ops import TorchOps
from gpu_worker.kernels.select import Backends
from gpu_worker.startup import parts

WAITING = {"nonzero", "masked_select", "repeat_interleave"}  # their shapes depend on values


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self._steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        result = self.add(_unwritten(func) if "empty" in name else func, args, kwargs or {})
        waits = name in WAITING or not all(map(torch.is_tensor, tree_leaves(result)))
        assert not waits, f"{name} waits for the device, which a capture cannot"
        return result

    def add(self, function, args, kwargs):
        result = function(*args, **kwargs)
        self._steps.append((function, args, kwargs, tree_leaves(result)))
        return result

    def taking_triton(self):
        """Launches go on the tape unrun, and later run in whichever mode is on by then."""
        if not (jit := sys.modules.get("triton.runtime.jit")):
            return nullcontext()

        def launch(*args, **kwargs):
            return jit.JITFunction.run(*args, **kwargs)

        def note(*args, **kwargs):
            self._steps.append((launch, args, kwargs, []))

        return mock.patch.object(jit.JITFunction, "run", note)

    def play(self):
        for function, args, kwargs, outputs in self._steps:
            results = tree_leaves(function(*args, **kwargs))
            for output, result in zip(outputs, results, strict=False):
                if output is not None and output.data_ptr() != result.data_ptr():
                    output.copy_(result)


def _unwritten(allocate):
    """A graph's scratch memory holds whatever another graph left there."""

    def poisoned(*args, **kwargs):
        tensor = allocate(*args, **kwargs)
        return tensor.fill_(torch.nan if tensor.is_floating_point() else 0)

    return poisoned


class TapeCapture:
    def __call__(self, work):
        tape = Tape()
        with tape.taking_triton(), tape:
            output = work()

        def replay():
            tape.play()
            return output

        return replay


def one_kernel(function):
    """Put a function on the tape whole: like a kernel, it may then look at its tensors' values."""

    def call(*args, **kwargs):
        if not isinstance(tape := _get_current_dispatch_mode(), Tape):
            return function(*args, **kwargs)
        with _disable_current_modes():
            return tape.add(function, args, kwargs)

    return call


class CapturableOps(TorchOps):
    """The CPU's operations, made to take a batch as the Triton kernels do."""

    apply_writes = one_kernel(TorchOps.apply_writes)
    draft_ngrams = one_kernel(TorchOps.draft_ngrams)
    build_batch = one_kernel(TorchOps.build_batch)
    choose = one_kernel(TorchOps.choose)
    find_slots = one_kernel(TorchOps.find_slots)
    sort_by_slot = one_kernel(TorchOps.sort_by_slot)
    add_lora = one_kernel(TorchOps.add_lora)
    delta_net = staticmethod(one_kernel(TorchOps.delta_net))
    latent_rope_and_store = staticmethod(one_kernel(TorchOps.latent_rope_and_store))

    def prepare_linear(self, *args):
        return one_kernel(super().prepare_linear(*args))

    def prepare_experts(self, *args):
        return one_kernel(super().prepare_experts(*args))

    @one_kernel
    def rope_and_store(self, qkv, cos_sin, cache, batch, *args, **kwargs):
        fresh = replace(batch)  # with no memo
        return TorchOps.rope_and_store(qkv, cos_sin, cache, fresh, *args, **kwargs)

    @one_kernel
    def attention(self, queries, cache, batch, *args, **kwargs):
        return super().attention(queries, cache, _read_lengths(batch), *args, **kwargs)

    @one_kernel
    def latent_attention(self, absorbed, rope_queries, cache, batch, scale):
        return super().latent_attention(absorbed, rope_queries, cache, _read_lengths(batch), scale)


def _read_lengths(batch):
    """The batch with exact counts. The host's must have sized a grid that covers them."""
    lens = batch.query_start_loc.diff().tolist()
    decodes, chunks = lens[: batch.num_decodes], lens[batch.num_decodes :]
    assert sum(decodes) <= batch.decode_tokens and max(decodes, default=0) <= batch.max_decode_len
    assert len(chunks) == len(batch.prefill_lens) and sum(chunks) <= sum(batch.prefill_lens)
    assert batch.seq_lens.max() <= batch.max_context
    if not batch.bounds_only:
        return replace(batch)
    if not any(decodes):  # the CPU's decoding wants at least one token
        tables = ("query_start_loc", "seq_lens", "block_tables")
        rest = {name: getattr(batch, name)[batch.num_decodes :] for name in tables}
        batch = replace(batch, num_decodes=0, **rest)
    return replace(batch, decode_tokens=sum(decodes), prefill_lens=tuple(chunks))


@contextmanager
def capturable_ops():
    """Runners loaded within it get `CapturableOps` in place of the CPU's own."""
    find = parts.find_backends

    def choose(device, *rest):
        return Backends((CapturableOps(),)) if device.type == "cpu" else find(device, *rest)

    with mock.patch.object(parts, "find_backends", choose):
        yield
