// The kernels that go through a row element by element: embedding, RMSNorm and SwiGLU.
#include "layers.h"

#include <math.h>

#include "activations.h"
#include "pool.h"

static void embed_row(const void *job, int64_t row) {
    const Embed *e = job;
    int64_t id = e->ids[row] - e->first, bytes = e->out.columns * element_size(e->out.dtype);
    if (id >= 0 && id < e->count)
        memcpy(row_of(&e->out, row).data, row_of(&e->table, id).data, bytes);
    else
        memset(row_of(&e->out, row).data, 0, bytes);
}

void embed(const Embed *e, int64_t rows) { parallel_rows(rows, e->out.columns, embed_row, e); }

static void scale_add_row(const void *job, int64_t row) {
    const ScaleAdd *s = job;
    Span x = row_of(&s->x, row), out = row_of(&s->out, row);
    Span y = s->y.data ? row_of(&s->y, row) : (Span){0};
    vec factor = splat(s->factor);
    for (int64_t i = 0, end = s->x.columns; i < end; i += LANES) {
        vec scaled = read_at(x, i, end) * factor;
        write_at(out, i, end, y.data ? scaled + read_at(y, i, end) : scaled);
    }
}

void scale_add(const ScaleAdd *s, int64_t rows) {
    parallel_rows(rows, s->x.columns, scale_add_row, s);
}

static void soft_cap_row(const void *job, int64_t row) {
    const SoftCap *s = job;
    Span x = row_of(&s->x, row);
    float cap = s->cap;
    for (int64_t i = 0, end = s->x.columns; i < end; i += LANES)
        write_at(x, i, end, capped(read_at(x, i, end), cap));
}

void soft_cap(const SoftCap *s, int64_t rows) {
    parallel_rows(rows, s->x.columns, soft_cap_row, s);
}

static float squares_of(Span x, int64_t width) {
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = read_at(x, i, width);
        squares = mul_add(value, value, squares);
    }
    return sum_lanes(squares);
}

float mean_square(Span x, int64_t width) { return squares_of(x, width) / width; }

void normalize(Span x, float mean_square, Span weight, int64_t width, float eps, Span out) {
    float factor = 1 / sqrtf(mean_square + eps);
    for (int64_t i = 0; i < width; i += LANES) {
        vec normed = read_at(x, i, width) * factor;
        write_at(out, i, width, weight.data ? normed * read_at(weight, i, width) : normed);
    }
}

static void rms_norm_row(const void *job, int64_t row) {
    const RmsNorm *n = job;
    if (n->residual.data) scale_add_row(&(ScaleAdd){n->x, 1, n->residual, n->total}, row);
    for (int64_t at = 0, width = n->weight.columns; at < n->x.columns; at += width) {
        Span x = skip(row_of(&n->total, row), at), out = skip(row_of(&n->out, row), at);
        normalize(x, mean_square(x, width), row_of(&n->weight, 0), width, n->eps, out);
    }
}

void rms_norm(const RmsNorm *n, int64_t rows) {
    parallel_rows(rows, n->x.columns, rms_norm_row, n);
}

static void sum_squares_row(const void *job, int64_t row) {
    const SumSquares *s = job;
    float *sums = s->sums + 2 * row;
    sums[0] = squares_of(row_of(&s->first, row), s->first.columns) * s->first_factor;
    sums[1] = squares_of(row_of(&s->second, row), s->second.columns) * s->second_factor;
}

void sum_squares(const SumSquares *s, int64_t rows) {
    parallel_rows(rows, s->first.columns + s->second.columns, sum_squares_row, s);
}

static void act_and_mul_row(const void *job, int64_t row) {
    const ActAndMul *a = job;
    int64_t width = a->out.columns, activation = a->activation;
    Span gates = row_of(&a->gate, row), x = row_of(&a->x, row), out = row_of(&a->out, row);
    if (a->gate.columns == 1) {
        float factor = activate(read_at(gates, 0, 1), activation)[0];
        scale_add_row(&(ScaleAdd){.x = a->x, .factor = factor, .out = a->out}, row);
        return;
    }
    for (int64_t i = 0; i < width; i += LANES) {
        vec factors = activate(read_at(gates, i, width), activation);
        write_at(out, i, width, factors * read_at(x, i, width));
    }
}

void act_and_mul(const ActAndMul *a, int64_t rows) {
    parallel_rows(rows, a->gate.columns + a->x.columns, act_and_mul_row, a);
}
