"""Two ways to exercise Triton kernels with no GPU, in one process.

`TRITON_INTERPRET` is read once, when a kernel is decorated, so it cannot serve both. These
redirect the launch instead, and the launchers run unchanged.
"""

from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, create_function_from_signature


@cache
def _interpreted(function):
    return interpreter.InterpretedFunction(function)


def _convert_float(values, source, target, rounding, own=interpreter._convert_float):
    """The interpreter halves a value that rounds up to a power of two in E4M3."""
    if (source, target) != (tl.float32, tl.float8e4nv):
        return own(values, source, target, rounding)
    return torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


@contextmanager
def interpreting(last_row_only=False):
    """Launches run in Triton's interpreter, on CPU tensors.

    `last_row_only` skips all but the last index of the grid's first axis, for huge tensors.
    """
    builder = interpreter.interpreter_builder

    def launch(kernel, *args, grid, **kwargs):
        if callable(grid):
            grid = grid(dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
        if "PDL" in kwargs:  # it has no inline assembly, and runs one kernel at a time anyway
            kwargs["PDL"] = False
        skipped = grid[0] - 1 if last_row_only else 0

        def enter(x, y, z):
            builder.grid_dim = (*grid, 1, 1)[:3]
            builder.grid_idx = (x + skipped, y, z)

        # A launch redirects `tl` by itself, but `tl.max` and its like are written on `tl.core`.
        core = interpreter._patch_lang(tl.max.fn)
        try:
            # A GPU does not warn of infinities either.
            with np.errstate(all="ignore"), mock.patch.object(builder, "set_grid_idx", enter):
                _interpreted(kernel.fn).run(*args, grid=(grid[0] - skipped, *grid[1:]), **kwargs)
        finally:
            core.restore()

    def call(function, *args, **kwargs):
        return _interpreted(function.fn).rewrite()(*args, **kwargs)

    with (
        mock.patch.multiple(JITFunction, run=launch, __call__=call),
        mock.patch.object(interpreter, "_convert_float", _convert_float),
    ):
        yield


@dataclass(frozen=True)
class Variant:
    """What one launch would have had compiled."""

    kernel: JITFunction
    source: ASTSource
    target: GPUTarget
    options: dict

    def compile(self):
        return triton.compile(self.source, target=self.target, options=self.options)


@contextmanager
def recording(capability=80, *, run=False):
    """Yields the variants that launches ask for, keyed as Triton's own cache is.

    The launches do nothing else unless `run` is set.
    """
    real_launch = JITFunction.run
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    variants = {}

    @cache
    def binder(kernel):
        return create_function_from_signature(kernel.signature, kernel.params, backend)

    def launch(kernel, *args, grid, warmup, **kwargs):
        assert 0 < grid[0] < 2**31 and all(0 < size < 2**16 for size in grid[1:]), grid
        bound, specialization, extra = binder(kernel)(*args, **kwargs)
        key = (kernel.__name__, str(specialization), str(extra))
        if key not in variants:
            options, *described = kernel._pack_args(backend, kwargs, bound, specialization, extra)
            variants[key] = Variant(kernel, ASTSource(kernel, *described), target, options.__dict__)
        if run:
            real_launch(kernel, *args, grid=grid, warmup=warmup, **kwargs)

    with mock.patch.object(JITFunction, "run", launch):
        yield variants
