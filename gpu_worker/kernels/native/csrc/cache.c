// Rotary embedding (rope), and writing a step's keys and values into the cache.
#include "cache.h"

#include "layers.h"
#include "pool.h"

INLINE void scatter(char *to, const char *from, int64_t count, int64_t stride, int64_t size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * stride * size, from + i * size, size);
}

static void store_keys(const Store *s, int64_t token) {
    const Cache *c = &s->cache;
    int64_t block = s->slot_mapping[token] / c->block_size;
    int64_t slot = s->slot_mapping[token] % c->block_size;
    for (int64_t head = 0; head < c->kv_heads; head++) {
        Span key = skip(keys_of(c), key_offset(c, block, head, slot));
        Span new_key = skip(row_of(&s->keys, token), head * c->key_dim);
        if (c->dtype == FLOAT32)
            scatter(key.data, new_key.data, c->key_dim, c->block_size, 4);
        else if (is_float8(c->dtype))
            write_float8(key, c->block_size, new_key, c->key_dim, key_scale(c, head));
        else
            scatter(key.data, new_key.data, c->key_dim, c->block_size, 2);
    }
}

static void store_values(const Store *s, int64_t token, bool normed, float eps) {
    const Cache *c = &s->cache;
    int64_t block = s->slot_mapping[token] / c->block_size, dim = c->value_dim;
    int64_t slot = s->slot_mapping[token] % c->block_size;
    for (int64_t head = 0; head < c->kv_heads; head++) {
        Span value = skip(values_of(c), value_offset(c, block, head, slot));
        Span new_value = skip(row_of(&s->values, token), head * dim);
        if (normed) {
            Span out = {scratch(SCRATCH_TASK, dim * sizeof(float)), new_value.dtype};
            normalize(new_value, mean_square(new_value, dim), (Span){0}, dim, eps, out);
            new_value = out;
        }
        if (is_float8(c->dtype))
            write_float8(value, 1, new_value, dim, value_scale(c, head));
        else
            memcpy(value.data, new_value.data, dim * element_size(c->dtype));
    }
}

static void store_token(const void *job, int64_t token) {
    const Store *s = job;
    if (s->slot_mapping[token] < 0) return;
    store_keys(s, token);
    store_values(s, token, false, 0);
}

void store(const Store *s, int64_t rows) {
    parallel_rows(rows, s->keys.columns + s->values.columns, store_token, s);
}

static void rotate(Span head, Span cos_sin, int64_t half, int64_t apart) {
    for (int64_t i = 0; i < half; i += LANES) {
        vec a = read_at(head, i, half), b = read_at(skip(head, apart), i, half);
        vec cos = read_at(cos_sin, i, half), sin = read_at(skip(cos_sin, half), i, half);
        write_at(head, i, half, a * cos - b * sin);
        write_at(skip(head, apart), i, half, b * cos + a * sin);
    }
}

// A token's query heads, with `column` 0, or its key heads, with 1.
static void norm_and_rotate(const RopeAndStore *r, const Matrix *heads, const Matrix *norm,
                            int64_t token, int64_t column) {
    int64_t dim = r->store.cache.key_dim;
    for (int64_t at = 0; at < heads->columns; at += dim) {
        Span head = skip(row_of(heads, token), at);
        if (norm->data) {
            const float *given = r->mean_squares;
            float mean = given ? given[2 * token + column] : mean_square(head, dim);
            normalize(head, mean, skip(row_of(norm, 0), given ? at : 0), dim, r->eps, head);
        }
        rotate(head, row_of(&r->cos_sin, r->positions[token]), r->cos_sin.columns / 2, r->apart);
    }
}

static void rope_and_store_token(const void *job, int64_t token) {
    const RopeAndStore *r = job;
    const Store *s = &r->store;
    norm_and_rotate(r, &r->queries, &r->query_norm, token, 0);
    if (r->query_scales) {
        Span queries = row_of(&r->queries, token);
        float scale = r->query_scales[r->positions[token]];
        for (int64_t i = 0, end = r->queries.columns; i < end; i += LANES)
            write_at(queries, i, end, read_at(queries, i, end) * scale);
    }
    if (!s->keys.columns || s->slot_mapping[token] < 0) return;
    store_values(s, token, r->norms_values, r->eps);  // first, since they may be the keys
    norm_and_rotate(r, &s->keys, &r->key_norm, token, 1);
    store_keys(s, token);
}

void rope_and_store(const RopeAndStore *r, int64_t rows) {
    int64_t width = r->queries.columns + r->store.keys.columns + r->store.values.columns;
    parallel_rows(rows, width, rope_and_store_token, r);
}
