# mypy: allow-untyped-decorators
"""Programmatic dependent launch (PDL): a kernel starts while the one before it still runs.

A decode step is a chain of short kernels, and memory idles while each drains and the next fills the
card. From compute capability 9.0 a kernel may be launched early. Until it calls `await_inputs` it
must write nothing, and read nothing that a kernel writes, but it can have its weights fetched.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait until all earlier kernels have ended, and let the next one start."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_rows(
    matrix: tl.tensor, rows: tl.tensor, wanted: tl.tensor, LENGTH: tl.constexpr, MOST: tl.constexpr
) -> None:
    """Have the first `MOST` bytes of some rows brought into L2, if rows are aligned for that."""
    BYTES: tl.constexpr = LENGTH * matrix.dtype.element_ty.primitive_bitwidth // 8
    if BYTES % 16 == 0:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2;"
            " mov.u32 $0, 0; }",
            "=r,l,r",
            [(matrix + rows * LENGTH).to(tl.int64), tl.where(wanted, min(MOST, BYTES), 0)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
