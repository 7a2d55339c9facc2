// The loops of a quantised product. A run of the panel is unpacked once, for all rows of the tile.
#include "quantized_matmul.h"

#define STRIP_ROWS 4  // whose sums over a run are in registers together
#define PREFETCH_BYTES 2048

// One run of a panel.
typedef struct {
    const char *codes;
    const uvec *unpacked;  // [steps, PANEL_VECTORS], if several rows share the unpacking
    vec scales[PANEL_VECTORS], shifts[PANEL_VECTORS];
} Run;

INLINE uvec unpack_step(Variant k, const char *codes, int step, int v) {
    if (k.element == FP8) return (uvec)widen_fp8(codes, step, v);
    bool shorts = dot_of(k) == SHORTS;
    uvec bytes = unpack_quad(codes, k.element, k.run, shorts ? step / 2 : step, v);
    if (shorts) return (uvec)(step % 2 ? (short_vec)bytes >> 8 : (short_vec)bytes & 0xFF);
    return flips_sign(k) ? bytes ^ 128 * EVERY_BYTE : bytes;
}

INLINE Run read_run(Variant k, const Form *form, Reader *reader) {
    Run run = {.codes = next_run(reader, form, k.element, k.run)};
    UNROLLED (line, run_bytes(k.element, k.run) / 64 + 1)
        prefetch(run.codes + PREFETCH_BYTES + 64 * line);
    UNROLLED (v, PANEL_VECTORS) {
        vec scales = run.scales[v] = reader->scales[v];
        if (k.element == FP8) run.scales[v] *= code_unit(FP8);
        if (!k.shifts) continue;
        run.shifts[v] = reader->offsets[v];
        if (centre_of(k) || !form->offsets || form->zeros) {
            vec apart = (float)centre_of(k) - zero_points(reader, form, k.element, v);
            run.shifts[v] = mul_add(apart, scales, run.shifts[v]);
        }
    }
    return run;
}

INLINE uvec weights_at(Variant k, const Run *run, bool unpacked, int step, int v) {
    return unpacked ? run->unpacked[step * PANEL_VECTORS + v] : unpack_step(k, run->codes, step, v);
}

INLINE void multiply_integers(Variant k, const Run *run, bool unpacked, const Word *x, int rows,
                              vec *totals) {
    const int steps = step_count(k), words = record_words(k);
    uvec sums[STRIP_ROWS][PANEL_VECTORS];
    UNROLLED (r, rows)
        UNROLLED (v, PANEL_VECTORS)
            sums[r][v] = centre_of(k) ? splat_bits(x + r * words + steps + START) : (uvec){0};
    UNROLLED (step, steps) {
        uvec w[PANEL_VECTORS];
        UNROLLED (v, PANEL_VECTORS) w[v] = weights_at(k, run, unpacked, step, v);
        UNROLLED (r, rows) {
            uvec input = splat_bits(x + r * words + step);
            UNROLLED (v, PANEL_VECTORS) sums[r][v] = dot_add(dot_of(k), sums[r][v], w[v], input);
        }
    }
    UNROLLED (r, rows) {
        const Word *trailer = x + r * words + steps;
        vec x_scale = splat(trailer[SCALE]), x_sum = splat(trailer[SUM]);
        UNROLLED (v, PANEL_VECTORS) {
            vec *total = &totals[r * PANEL_VECTORS + v];
            *total = mul_add(dot_total(dot_of(k), sums[r][v]), run->scales[v] * x_scale, *total);
            if (k.shifts) *total = mul_add(x_sum, run->shifts[v], *total);
        }
    }
}

// Even and odd columns are summed apart, so that one row need not wait for each addition in turn.
// Several rows have registers for only one of the two at a time.
INLINE void multiply_floats(Variant k, const Run *run, bool unpacked, const Word *x, int rows,
                            vec *totals) {
    // Or else the compiler tries to keep all the unpacked weights in registers.
    if (unpacked) __asm__("" : : "r"(run->unpacked) : "memory");
    vec sums[2][STRIP_ROWS][PANEL_VECTORS] = {0};
    UNROLLED (i, k.run) {
        int column = rows == 1 ? i : 2 * i % k.run + 2 * i / k.run;
        UNROLLED (r, rows) {
            vec input = splat(x[r * k.run + column]), *sum = sums[column % 2][r];
            UNROLLED (v, PANEL_VECTORS)
                sum[v] = mul_add((vec)weights_at(k, run, unpacked, column, v), input, sum[v]);
        }
    }
    UNROLLED (r, rows) {
        UNROLLED (v, PANEL_VECTORS) {
            vec *total = &totals[r * PANEL_VECTORS + v];
            *total = mul_add(sums[0][r][v] + sums[1][r][v], run->scales[v], *total);
        }
    }
}

// Adds one run of a few rows to their totals.
INLINE void multiply_strip(Variant k, const Run *run, bool unpacked, const Word *x, int rows,
                           vec *totals) {
    if (k.element == FP8)
        multiply_floats(k, run, unpacked, x, rows, totals);
    else
        multiply_integers(k, run, unpacked, x, rows, totals);
}

typedef struct {
    const Form *form;
    const char *panel;
    const Word *x;
    int64_t runs, rows;
    vec *totals;  // [rows, PANEL_VECTORS]
} Pass;

INLINE void multiply_one_row(Variant k, Form form, const Pass *pass) {
    Reader reader = open_panel(pass->panel);
    vec totals[PANEL_VECTORS] = {0};
    const Word *x = pass->x;
    for (int64_t left = pass->runs; left; left--, x += record_words(k)) {
        Run run = read_run(k, &form, &reader);
        multiply_strip(k, &run, false, x, 1, totals);
    }
    UNROLLED (v, PANEL_VECTORS) pass->totals[v] = totals[v];
}

INLINE void multiply_rows(Variant k, Form form, const Pass *pass) {
    Reader reader = open_panel(pass->panel);
    const Word *x = pass->x;
    const int64_t rows = pass->rows;
    memset(pass->totals, 0, rows * PANEL * sizeof(float));
    for (int64_t left = pass->runs; left; left--) {
        uvec unpacked[MAX_RUN / 2 * PANEL_VECTORS];
        Run run = read_run(k, &form, &reader);
        run.unpacked = unpacked;
        UNROLLED (step, step_count(k))
            UNROLLED (v, PANEL_VECTORS)
                unpacked[step * PANEL_VECTORS + v] = unpack_step(k, run.codes, step, v);
        vec *totals = pass->totals;
        for (int64_t strips = rows / STRIP_ROWS; strips; strips--) {
            multiply_strip(k, &run, true, x, STRIP_ROWS, totals);
            x += STRIP_ROWS * record_words(k), totals += STRIP_ROWS * PANEL_VECTORS;
        }
#pragma GCC unroll 1
        for (int64_t singles = rows % STRIP_ROWS; singles; singles--) {
            multiply_strip(k, &run, true, x, 1, totals);
            x += record_words(k), totals += PANEL_VECTORS;
        }
    }
}

INLINE void multiply_pass(Variant k, const Pass *pass) {
    Form form = *pass->form;
    if (!k.shifts) form.zeros = form.offsets = false;  // so that the compiler knows it
    if (pass->rows == 1)
        multiply_one_row(k, form, pass);
    else
        multiply_rows(k, form, pass);
}

// Each variant gets loops of its own.
// clang-format off
#define VARIANTS(X) \
    X(UINT4, 32, 0) X(UINT4, 32, 1) X(UINT4, 16, 1) X(UINT5, 32, 0) X(UINT5, 32, 1) \
    X(UINT6, 16, 0) X(UINT6, 16, 1) X(UINT8, 32, 0) X(UINT8, 32, 1) X(UINT8, 16, 1) \
    X(FP4, 32, 0) X(FP4, 16, 0) X(FP8, 16, 0)
#define DEFINE(element, run, shifts) \
    static void multiply_##element##_##run##_##shifts(const Pass *pass) { \
        multiply_pass((Variant){element, run, shifts}, pass); \
    }
#define LIST(element, run, shifts) \
    [element][run / MAX_RUN][shifts] = multiply_##element##_##run##_##shifts,

VARIANTS(DEFINE)
static void (*const loops[FP8 + 1][2][2])(const Pass *) = {VARIANTS(LIST)};
// clang-format on

void multiply_quantized(const PackedWeight *w, const char *panel, const Word *tile, int64_t rows,
                        float *sums) {
    Variant k = variant_of(w);
    Pass pass = {&w->form, panel, tile, run_count(w), rows, (vec *)sums};
    loops[k.element][k.run / MAX_RUN][k.shifts](&pass);
}
