// A line of `Tile.x` and 16 pairs of a panel are already laid out as the unit wants its operands.
// It computes each row of a register apart, so the rows that share a tile change no bit.
#include "amx.h"

#if HAS_AMX

#include <sys/syscall.h>
#include <unistd.h>

#define ARCH_REQ_XCOMP_PERM 0x1023
#define XFEATURE_XTILEDATA 18
#define REGISTER_ROWS 16
#define ROW_BYTES 64

// The compiler is not told that the unit's loads and stores touch memory.
#define BARRIER() __asm__ volatile("" ::: "memory")

// Linux lends the registers only to a process that asks. `build.py` has seen that it will.
__attribute__((constructor)) static void ask_for_registers(void) {
    syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA);
}

void amx_configure(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } config = {.palette = 1, .row_bytes[0 ... 7] = ROW_BYTES, .rows[0 ... 7] = REGISTER_ROWS};
    __asm__ volatile("ldtilecfg %0" ::"m"(config));
}

void amx_pack_row(Span x, int64_t inputs, Word *to, int64_t stride) {
    int64_t parts = amx_parts(x.dtype);
    for (int64_t i = 0; i < round_up(inputs, 2 * LINE); i += 2 * LINE, to += stride) {
        vec low = read_at(x, i, inputs), high = read_at(x, i + LANES, inputs);
        for (int64_t part = 0; part < parts; part++) {
            vec low_part = second_of_pairs(low), high_part = second_of_pairs(high);
            store_vec(to + part * LINE, (vec)_mm512_cvtne2ps_pbh(high_part, low_part));
            low -= low_part, high -= high_part;
        }
    }
}

// One pass over the panel, for 16 rows or, if `tall`, 32. Registers 0 to 3 hold the sums, 4 and 5
// the rows, and 6 and 7 the two halves of the panel.
INLINE void multiply_lines(Tile pass, int64_t line_stride, bool tall) {
    const int64_t pair_bytes = PANEL * sizeof(Word), sum_bytes = PANEL * sizeof(float);
    _tile_zero(0);
    _tile_zero(1);
    if (tall) {
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int64_t line = 0; line < pass.lines; line++) {
        _tile_loadd(6, pass.panel, pair_bytes);
        _tile_loadd(4, pass.x, ROW_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, pass.panel + ROW_BYTES, pair_bytes);
        _tile_dpbf16ps(1, 4, 7);
        if (tall) {
            _tile_loadd(5, pass.x + REGISTER_ROWS * LINE, ROW_BYTES);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        for (int64_t at = 0; at < LINE * pass.ahead_step; at += 64) prefetch(pass.ahead + at);
        pass.x += line_stride, pass.panel += LINE * pair_bytes, pass.ahead += LINE * pass.ahead_step;
    }
    _tile_stored(0, pass.sums, sum_bytes);
    _tile_stored(1, pass.sums + LANES, sum_bytes);
    if (tall) {
        _tile_stored(2, pass.sums + REGISTER_ROWS * PANEL, sum_bytes);
        _tile_stored(3, pass.sums + REGISTER_ROWS * PANEL + LANES, sum_bytes);
    }
}

void amx_multiply_tile(const Tile *tile, int64_t rows, int64_t parts) {
    int64_t height = rows * parts;
    Tile pass = *tile;
    pass.ahead_step = ceil_div(tile->ahead_step, ceil_div(height, AMX_ROWS));
    BARRIER();
    for (int64_t left = height; left > 0; left -= AMX_ROWS) {
        if (left > REGISTER_ROWS)
            multiply_lines(pass, height * LINE, true);
        else
            multiply_lines(pass, height * LINE, false);
        pass.x += AMX_ROWS * LINE, pass.sums += AMX_ROWS * PANEL;
        pass.ahead += pass.lines * LINE * pass.ahead_step;
    }
    BARRIER();
    for (int64_t r = 0; parts > 1 && r < rows; r++) {
        UNROLLED (v, PANEL_VECTORS) {
            const float *part = tile->sums + r * parts * PANEL + v * LANES;
            vec rest = load_vec(part + PANEL) + load_vec(part + 2 * PANEL);
            store_vec(tile->sums + r * PANEL + v * LANES, load_vec(part) + rest);
        }
    }
}

#endif
