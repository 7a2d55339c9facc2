// The kernels that go through a row element by element: embedding, norm and activation.
#include "layers.h"

#include <math.h>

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

void normalize(Span x, Span weight, int64_t width, float eps, Span out) {
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec value = read_at(x, i, width);
        squares = mul_add(value, value, squares);
    }
    float factor = 1 / sqrtf(sum_lanes(squares) / width + eps);
    for (int64_t i = 0; i < width; i += LANES)
        write_at(out, i, width, read_at(x, i, width) * factor * read_at(weight, i, width));
}

static void rms_norm_row(const void *job, int64_t row) {
    const RmsNorm *n = job;
    if (n->residual.data) scale_add_row(&(ScaleAdd){n->x, 1, n->residual, n->total}, row);
    normalize(row_of(&n->total, row), row_of(&n->weight, 0), n->x.columns, n->eps,
              row_of(&n->out, row));
}

void rms_norm(const RmsNorm *n, int64_t rows) {
    parallel_rows(rows, n->x.columns, rms_norm_row, n);
}

static void silu_and_mul_row(const void *job, int64_t row) {
    const SiluAndMul *s = job;
    int64_t width = s->out.columns;
    Span gates = row_of(&s->gate_up, row), ups = skip(gates, width), out = row_of(&s->out, row);
    for (int64_t i = 0; i < width; i += LANES) {
        vec gate = read_at(gates, i, width);
        write_at(out, i, width, gate / (1 + vec_exp(-gate)) * read_at(ups, i, width));
    }
}

void silu_and_mul(const SiluAndMul *s, int64_t rows) {
    parallel_rows(rows, s->gate_up.columns, silu_and_mul_row, s);
}
