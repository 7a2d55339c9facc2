// An encoder's kernels that go through a row element by element: layer norm and GELU.
#include <math.h>

#include "activations.h"
#include "elements.h"
#include "pool.h"

// The variance is taken about the mean, in a pass of its own: BERT's rows hold large outliers.
static void layer_norm_row(const void *job, int64_t row) {
    const LayerNorm *n = job;
    int64_t width = n->x.columns;
    Span x = row_of(&n->x, row), residual = row_of(&n->residual, row);
    Span weight = row_of(&n->weight, 0), bias = row_of(&n->bias, 0);
    float *total = scratch(SCRATCH_TASK, round_up(width, LANES) * sizeof(float));
    vec sums = splat(0), squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec sum = read_at(x, i, width) + read_at(residual, i, width);
        store_vec(total + i, sum);
        sums += sum;
    }
    float mean = sum_lanes(sums) / width;
    for (int64_t i = width; i % LANES; i++) total[i] = mean;
    for (int64_t i = 0; i < width; i += LANES) {
        vec centred = load_vec(total + i) - mean;
        squares = mul_add(centred, centred, squares);
    }
    float factor = 1 / sqrtf(sum_lanes(squares) / width + (float)n->eps);
    for (int64_t i = 0; i < width; i += LANES) {
        vec normed = (load_vec(total + i) - mean) * factor;
        write_at(x, i, width, mul_add(normed, read_at(weight, i, width), read_at(bias, i, width)));
    }
}

void layer_norm(const LayerNorm *n, int64_t rows) {
    parallel_rows(rows, n->x.columns, layer_norm_row, n);
}

// x P(X < x) is max(x, 0) - |x| P(X > |x|). That tail is formula 26.2.17 of Abramowitz and Stegun,
// which is within 7.5e-8, with the density's 1 / sqrt(2 pi) taken into its coefficients.
INLINE vec exact_gelu(vec x) {
    vec size = (vec)((uvec)x & 0x7FFFFFFF);
    vec t = 1 / mul_add(size, splat(0.2316419f), splat(1));
    vec series = mul_add(t, splat(0.530702714f), splat(-0.726576013f));
    series = mul_add(series, t, splat(0.710706871f));
    series = mul_add(series, t, splat(-0.142248368f));
    series = mul_add(series, t, splat(0.127414796f));
    return vec_max(splat(0), x) - size * t * series * vec_exp(-0.5f * x * x);
}

static void gelu_row(const void *job, int64_t row) {
    const Gelu *g = job;
    Span x = row_of(&g->x, row);
    bool approximate = g->approximate;
    for (int64_t i = 0, end = g->x.columns; i < end; i += LANES) {
        vec value = read_at(x, i, end);
        write_at(x, i, end, approximate ? activate(value, GELU_TANH) : exact_gelu(value));
    }
}

void gelu(const Gelu *g, int64_t rows) { parallel_rows(rows, g->x.columns, gelu_row, g); }
