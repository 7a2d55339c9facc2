// What latent attention (MLA) needs around the attention kernel: a product for each head, and the
// write of a token's latent and rope key.
#include "cache.h"
#include "layers.h"
#include "matmul.h"
#include "pool.h"

// The columns of one head, in every row.
static Matrix head_of(const Heads *heads, int64_t head) {
    Matrix matrix = heads->first;
    matrix.data = skip(row_of(&matrix, 0), head * heads->stride).data;
    return matrix;
}

void head_linear(const HeadLinear *h, int64_t rows) {
    int64_t outputs = h->weights[0].outputs;
    Heads out = {{h->out.data, h->out.dtype, outputs, h->out.stride}, h->x.count, outputs};
    Product *products = scratch(SCRATCH_JOB, h->x.count * sizeof(Product));
    for (int64_t head = 0; head < h->x.count; head++) {
        Linear product = {
            .x = head_of(&h->x, head), .weight = h->weights[head], .out = head_of(&out, head)};
        products[head] = (Product){.linear = product, .rows = rows};
    }
    multiply(products, h->x.count);
}

static void rotate_into(const LatentRopeAndStore *r, int64_t token, Span from, Span to) {
    int64_t dim = r->queries.first.columns, half = dim / 2;
    int64_t step = r->interleaved ? 2 : 1, partner = r->interleaved ? 1 : half;
    const float *cos = (const float *)row_of(&r->cos_sin, r->positions[token]).data;
    const float *sin = cos + half;
    float *x = scratch(SCRATCH_TASK, dim * sizeof(float));
    for (int64_t i = 0; i < dim; i += LANES) write_at(floats(x), i, dim, read_at(from, i, dim));
    for (int64_t i = 0; i < half; i++) {
        float a = x[i * step], b = x[i * step + partner];
        x[i * step] = a * cos[i] - b * sin[i];
        x[i * step + partner] = b * cos[i] + a * sin[i];
    }
    for (int64_t i = 0; i < dim; i += LANES) write_at(to, i, dim, read_at(floats(x), i, dim));
}

static void rope_and_store_token(const void *job, int64_t token) {
    const LatentRopeAndStore *r = job;
    const Cache *c = &r->cache;
    for (int64_t head = 0; head < r->queries.count; head++) {
        Matrix queries = head_of(&r->queries, head);
        Span rotated = skip(row_of(&r->out, token), head * queries.columns);
        rotate_into(r, token, row_of(&queries, token), rotated);
    }
    int64_t slot = r->slot_mapping[token];
    if (slot < 0) return;
    Span from = row_of(&r->compressed, token);
    Span place = skip(keys_of(c), value_offset(c, slot / c->block_size, 0, slot % c->block_size));
    Span to = place;
    if (is_float8(c->dtype))
        to = (Span){scratch(SCRATCH_OPERANDS, c->key_dim * sizeof(float)), from.dtype};
    Span weight = row_of(&r->norm_weight, 0);
    normalize(from, mean_square(from, c->value_dim), weight, c->value_dim, r->eps, to);
    rotate_into(r, token, skip(from, c->value_dim), skip(to, c->value_dim));
    if (is_float8(c->dtype)) write_float8(place, 1, to, c->key_dim, key_scale(c, 0));
}

void latent_rope_and_store(const LatentRopeAndStore *r, int64_t rows) {
    parallel_rows(rows, r->out.columns + r->compressed.columns, rope_and_store_token, r);
}
