# mypy: allow-untyped-decorators
"""Dequantises a tile of any packed matrix in registers. Every kernel reads packed weights so.

An H100's memory delivers a 4-bit weight in the time of five instructions, so those count as much as
the bytes do. Converting an integer to a float is slow. Instead, a code of b bits is put at the
top of the fraction of the float32 2 ** b, which then reads 2 ** b + code. One multiply-add takes
that to the weight, whatever the form.
"""

import triton
import triton.language as tl

from gpu_worker.kernels import quantized
from gpu_worker.kernels.gpu.kv_float8 import load_stored

SUPER_BLOCK = tl.constexpr(quantized.SUPER_BLOCK)


@triton.jit
def unpack(
    planes: tl.tuple, rows: tl.tensor, first: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr,
    DTYPE: tl.constexpr, BY_EIGHTS: tl.constexpr = False,
) -> tl.tensor:  # fmt: skip
    """[rows, WIDTH] from column `first`, before `scale_rows`. It is finite past the last column.

    Every one of `rows` exists. `BY_EIGHTS` gives a thread eight neighbouring columns, as a load of
    16-bit inputs does, so that the two meet with no exchange between threads.
    """
    # Tiles are [rows, runs, elements of a run], so that a run's scale is loaded once.
    RUN: tl.constexpr = min(WIDTH, LAYOUT.run)
    PER: tl.constexpr = 1 if LAYOUT.bits == 8 else 8  # columns in an element of the codes
    row, starts = rows[:, None, None], first + tl.arange(0, WIDTH // RUN)[None, :, None] * RUN
    index = starts // PER + tl.arange(0, RUN // PER)[None, None, :]
    inside = (index < LAYOUT.padded // PER) | (LAYOUT.padded % WIDTH == 0)
    if BY_EIGHTS:
        index = tl.multiple_of(index, [1, 1, 8 // PER])
    before = row * (LAYOUT.padded // PER)  # added first, since that sum is the same in every step
    codes = planes.codes + before + index
    scale, offset = _scale_and_offset(planes, row, starts, LAYOUT, WIDTH)

    if LAYOUT.element == "fp8":
        tile = load_stored(codes, inside, tl.float32, LAYOUT)
        if LAYOUT.widening == "e4m3 by bits":
            scale *= 256.0
        tile *= scale
    elif LAYOUT.element == "int8":
        signed = tl.load(codes, inside, 0).to(tl.uint8, bitcast=True).to(tl.int32)
        bits = signed << 15 ^ (planes.exponent | 1 << 22)
        tile = bits.to(tl.float32, bitcast=True) * scale + offset
    else:
        words = tl.load(codes, inside, 0)
        high = words
        if planes.high_bits is not None:
            high = tl.load(planes.high_bits + before + index, inside, 0).to(tl.int32)
        loaded = (words, high, planes.exponent, scale, offset)
        # A join keeps its new axis within a thread, and puts it last.
        tile = tl.join(
            tl.join(_two_weights(loaded, 0, LAYOUT), _two_weights(loaded, 2, LAYOUT)),
            tl.join(_two_weights(loaded, 1, LAYOUT), _two_weights(loaded, 3, LAYOUT)),
        )
    # Narrowed last: Triton 3.6 aborts on some reshapes that lead straight into a product.
    return tl.reshape(tile, (rows.shape[0], WIDTH)).to(DTYPE)


@triton.jit
def scale_rows(values: tl.tensor, planes: tl.tuple, rows: tl.tensor) -> tl.tensor:
    """Weights, or sums over them, times their outputs' own scales. `rows` is broadcast."""
    if planes.row_scales is not None:
        values *= tl.load(planes.row_scales + rows)
    return values


@triton.jit
def _scale_and_offset(
    planes: tl.tuple, row: tl.tensor, starts: tl.tensor, LAYOUT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """For each run: weight = (2 ** bits + code) * scale + offset, or a float's value * scale."""
    group = _place(row, starts, LAYOUT.group or 2**30, LAYOUT, WIDTH)
    block = _place(row, starts, SUPER_BLOCK, LAYOUT, WIDTH)
    scale = _load_or(planes.scales, group, 1.0) * _load_or(planes.super_scales, block, 1.0)
    zero = _load_or(planes.zeros, group, LAYOUT.zero)
    offset = (-(1 << LAYOUT.bits) - zero) * scale
    if planes.offsets is not None:
        offset += _load_or(planes.offsets, group, 0.0) * _load_or(planes.super_offsets, block, 1.0)
    return scale, offset


@triton.jit
def _place(
    row: tl.tensor, starts: tl.tensor, UNIT: tl.constexpr, LAYOUT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """In a plane with a value for each `UNIT` columns: where rows begin, each run's, and a mask."""
    inside = (starts < LAYOUT.columns) | (LAYOUT.columns % WIDTH == 0)
    return row * ((LAYOUT.columns - 1) // UNIT + 1), starts // UNIT, inside


@triton.jit
def _load_or(plane: tl.tensor, place: tl.tuple, ABSENT: tl.constexpr) -> tl.tensor:
    before, index, inside = place
    if plane is None:
        values = tl.full((1, 1, 1), ABSENT, tl.float32)
    else:
        values = tl.load(plane + before + index, inside, 0).to(tl.float32)
    return values


@triton.jit
def _two_weights(loaded: tl.tuple, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    return tl.join(_weight(loaded, PLACE, LAYOUT), _weight(loaded, PLACE + 4, LAYOUT))


@triton.jit
def _weight(loaded: tl.tuple, PLACE: tl.constexpr, LAYOUT: tl.constexpr) -> tl.tensor:
    """Of each word's column `PLACE`."""
    words, high, exponent, scale, offset = loaded
    if LAYOUT.element == "fp4":
        # E2M1 at the bottom of a float32's exponent is 2 ** 126 times too small. The sign goes to
        # the top first, and the shift down keeps a copy of it there.
        bits = words << 28 - 4 * PLACE >> 6 & -0x7E400000  # 0x81C00000
        weight = bits.to(tl.float32, bitcast=True) * 2.0**126 * scale
    else:
        bits = _field(words, 4 * PLACE, 4, 23 - LAYOUT.bits) | exponent
        if LAYOUT.bits > 4:
            bits |= _field(high, (LAYOUT.bits - 4) * PLACE, LAYOUT.bits - 4, 27 - LAYOUT.bits)
        weight = bits.to(tl.float32, bitcast=True) * scale + offset
    return weight


@triton.jit
def _field(words: tl.tensor, FROM: tl.constexpr, BITS: tl.constexpr, TO: tl.constexpr) -> tl.tensor:
    moved = words << TO - FROM if TO >= FROM else words >> FROM - TO
    return moved & (1 << BITS) - 1 << TO
