// x @ weight.T over quantised weights, for one panel and a tile of rows.
//
// Each row of x is rounded to 8 bits, with a scale for each run of columns. A run's product is then
// an exact sum of integers, which is scaled once and added to a float32 total:
//
//     total += x_scale * scale * sum((code - centre) * x) + x_sum * shift
//
// `centre` is a constant of the form. Taking it off keeps the sum within 16 bits, and costs nothing
// for each weight, since the sum simply starts from -centre * sum(x). `shift` is what a group's own
// zero point or offset adds to each of its weights. Nothing here looks across rows, so neither
// tiles nor threads change a bit of the result.
//
// FP8's values span 18 bits, so they are widened and multiplied with x as it is.
#include "dot.h"
#include "pool.h"
#include "quantized.h"

#define STRIP_ROWS 4  // whose sums over a run are in registers together
#define PREFETCH_BYTES 1536
#define SMALLEST_TOP 1e-30f  // 127 over it is finite

// What a loop is compiled for.
typedef struct {
    int element, run;
    bool shifts;
} Variant;

INLINE Variant variant_of(const PackedWeight *w) {
    return (Variant){w->form.element, run_length(w), w->form.zeros || w->form.offsets};
}

INLINE Dot dot_of(Variant k) { return dot_for(code_bits(k.element)); }

// A step takes one word of x, which is one, two or four columns.
INLINE int step_count(Variant k) {
    return k.run / (k.element == FP8 ? 1 : dot_of(k) == SHORTS ? 2 : 4);
}

// Sums of 4-bit codes fit as they are, which saves an addition where there is a shift anyway.
INLINE int centre_of(Variant k) { return k.element == UINT4 && k.shifts ? 0 : middle_code(k.element); }
INLINE bool flips_sign(Variant k) { return SIGNED_CODES && k.element == UINT8; }

// A tile of x is [runs, rows, record]. A record is a word for each step, and then these.
enum { START, SCALE, SUM, TRAILER };
INLINE int record_words(Variant k) { return step_count(k) + (k.element == FP8 ? 0 : TRAILER); }

int64_t rounded_words_per_row(const PackedWeight *w) {
    return run_count(w) * record_words(variant_of(w));
}

// ---- Rounding x. The compiler turns these loops into vector code.

// The largest size, or a NaN if there is one: by its bits it is larger than any number.
INLINE float top_of(const float *x, int count) {
    int32_t top = 0;
#pragma GCC unroll 1
    for (int i = 0; i < count; i++) {
        int32_t bits;
        memcpy(&bits, x + i, sizeof bits);
        top = (bits & INT32_MAX) > top ? bits & INT32_MAX : top;
    }
    float size;
    memcpy(&size, &top, sizeof size);
    return size < SMALLEST_TOP ? SMALLEST_TOP : size;
}

INLINE void round_run(Variant k, const float *x, Word *record) {
    const float rounder = 0x1.8p23f;  // adding it leaves a whole number in the lowest bits
    float top = top_of(x, k.run), factor = 127 / top;
    uint32_t whole[MAX_RUN];
    uvec sums = {0};
    UNROLLED (v, k.run / LANES) {
        uvec rounded = (uvec)(load_vec(x + v * LANES) * factor + rounder) - (uvec)splat(rounder);
        memcpy(whole + v * LANES, &rounded, sizeof rounded);
        sums += rounded;
    }
    if (dot_of(k) == SHORTS) {  // the even columns, then the odd
        uint16_t shorts[MAX_RUN];
        for (int i = 0; i < k.run / 2; i++)
            shorts[i] = whole[2 * i], shorts[k.run / 2 + i] = whole[2 * i + 1];
        memcpy(record, shorts, k.run * sizeof *shorts);
    } else {
        uint8_t bytes[MAX_RUN];
        for (int i = 0; i < k.run; i++) bytes[i] = whole[i];
        memcpy(record, bytes, k.run);
    }
    uint32_t halves[2] = {0}, centre = flips_sign(k) ? 0 : centre_of(k);
    UNROLLED (lane, LANES) halves[lane / 2 % 2] += sums[lane];
    uint32_t sum = halves[0] + halves[1], start = -centre * sum;
    if (dot_of(k) == NARROW_BYTES) start = (-centre * halves[0] & 0xFFFF) | -centre * halves[1] << 16;
    float scale = top / 127 + top * 0;  // an infinity cannot be rounded, and gives NaN
    Word *trailer = record + step_count(k);
    memcpy(trailer + START, &start, sizeof start);
    trailer[SCALE] = scale * code_unit(k.element);
    trailer[SUM] = scale * (int32_t)sum;
}

INLINE void round_runs(Variant k, const float *x, int64_t runs, int64_t rows, Word *record) {
    for (int64_t run = 0; run < runs; run++, x += k.run, record += rows * record_words(k)) {
        if (k.element == FP8)
            memcpy(record, x, k.run * sizeof *x);
        else
            round_run(k, x, record);
    }
}

// x in float32, in the order of the weight's columns, with zeros up to a whole run.
static const float *by_column(const PackedWeight *w, Span x, int64_t inputs) {
    int64_t columns = run_count(w) * run_length(w);
    if (x.dtype == FLOAT32 && inputs == columns && !w->form.order) return (const float *)x.data;
    float *wide = scratch(SCRATCH_OPERANDS, 2 * columns * sizeof(float)), *sorted = wide + columns;
    for (int64_t i = 0; i < columns; i += LANES) store_vec(wide + i, read_at(x, i, inputs));
    if (!w->form.order) return wide;
    for (int64_t i = 0; i < columns; i++)
        sorted[i] = i < w->inputs && w->form.order[i] >= 0 ? wide[w->form.order[i]] : 0;
    return sorted;
}

// ---- The product.

// One run of a panel.
typedef struct {
    const char *codes;
    const uvec *unpacked;  // [steps, PANEL_VECTORS], if several rows share the unpacking
    vec scales[PANEL_VECTORS], shifts[PANEL_VECTORS];
} Run;

INLINE uvec unpack_step(Variant k, const char *codes, int step, int v) {
    if (k.element == FP8) return (uvec)widen_fp8(codes, step, v);
    int quads = k.run / 4;
    uvec bytes = unpack_quad(codes, k.element, k.run, step % quads, v);
    if (dot_of(k) != SHORTS) return flips_sign(k) ? bytes ^ 128 * EVERY_BYTE : bytes;
    return (uvec)(step < quads ? (short_vec)bytes & 0xFF : (short_vec)bytes >> 8);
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

// Adds one run of a few rows to their totals.
INLINE void multiply_strip(Variant k, const Run *run, bool unpacked, const Word *x, int rows,
                           vec *totals) {
    const int steps = step_count(k), words = record_words(k);
    const bool starts = k.element != FP8 && centre_of(k);
    uvec sums[STRIP_ROWS][PANEL_VECTORS];
    UNROLLED (r, rows)
        UNROLLED (v, PANEL_VECTORS)
            sums[r][v] = starts ? splat_bits(x + r * words + steps + START) : (uvec){0};
    UNROLLED (step, steps) {
        uvec w[PANEL_VECTORS];
        UNROLLED (v, PANEL_VECTORS)
            w[v] = unpacked ? run->unpacked[step * PANEL_VECTORS + v]
                            : unpack_step(k, run->codes, step, v);
        UNROLLED (r, rows) {
            uvec input = splat_bits(x + r * words + step);
            UNROLLED (v, PANEL_VECTORS)
                sums[r][v] = k.element == FP8 ? (uvec)mul_add((vec)w[v], (vec)input, (vec)sums[r][v])
                                              : dot_add(dot_of(k), sums[r][v], w[v], input);
        }
    }
    UNROLLED (r, rows) {
        const Word *trailer = x + r * words + steps;
        UNROLLED (v, PANEL_VECTORS) {
            vec *total = &totals[r * PANEL_VECTORS + v];
            if (k.element == FP8) {
                *total = mul_add((vec)sums[r][v], run->scales[v], *total);
                continue;
            }
            vec scale = run->scales[v] * trailer[SCALE];
            *total = mul_add(dot_total(dot_of(k), sums[r][v]), scale, *total);
            if (k.shifts) *total = mul_add(splat(trailer[SUM]), run->shifts[v], *total);
        }
    }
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

// ---- Each variant gets loops of its own.

typedef struct {

    void (*round)(const float *x, int64_t runs, int64_t rows, Word *record);
    void (*multiply)(const Pass *);
} Loops;

// clang-format off
#define VARIANTS(X) \
    X(UINT4, 32, 0) X(UINT4, 32, 1) X(UINT4, 16, 0) X(UINT4, 16, 1) X(UINT5, 32, 0) X(UINT5, 32, 1) \
    X(UINT6, 16, 0) X(UINT6, 16, 1) X(UINT8, 32, 0) X(UINT8, 32, 1) X(UINT8, 16, 0) X(UINT8, 16, 1) \
    X(FP4, 32, 0) X(FP4, 16, 0) X(FP8, 16, 0)

#define DEFINE(s, n, z) \
    static void round_##s##_##n##_##z(const float *x, int64_t runs, int64_t rows, Word *record) { \
        round_runs((Variant){s, n, z}, x, runs, rows, record); \
    } \
    static void multiply_##s##_##n##_##z(const Pass *pass) { \
        Form form = *pass->form; \
        if (!z) form.zeros = form.offsets = false; \
        if (pass->rows == 1) multiply_one_row((Variant){s, n, z}, form, pass); \
        else multiply_rows((Variant){s, n, z}, form, pass); \
    }
#define LIST(s, n, z) [s][n / MAX_RUN][z] = {round_##s##_##n##_##z, multiply_##s##_##n##_##z},
// clang-format on

VARIANTS(DEFINE)

static const Loops *loops_for(const PackedWeight *w) {
    static const Loops loops[FP8 + 1][2][2] = {VARIANTS(LIST)};
    Variant k = variant_of(w);
    return &loops[k.element][k.run / MAX_RUN][k.shifts];
}

void round_row(const PackedWeight *w, Span x, int64_t inputs, int64_t row, int64_t rows,
               Word *tile) {
    Word *first = tile + row * record_words(variant_of(w));
    loops_for(w)->round(by_column(w, x, inputs), run_count(w), rows, first);
}

void multiply_quantized(const PackedWeight *w, int64_t panel, const Word *tile, int64_t rows,
                        float *sums) {
    Pass pass = {&w->form, quantized_panel(w, panel), tile, run_count(w), rows, (vec *)sums};
    loops_for(w)->multiply(&pass);
}
