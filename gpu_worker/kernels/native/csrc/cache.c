// Rotary embedding, and writing a step's keys and values into the cache.
#include "cache.h"

#include "layers.h"
#include "pool.h"

INLINE void scatter(char *to, const char *from, int64_t count, int64_t stride, int64_t size) {
    for (int64_t i = 0; i < count; i++) memcpy(to + i * stride * size, from + i * size, size);
}

static void store_token(const void *job, int64_t token) {
    const Store *s = job;
    const Cache *c = &s->cache;
    if (s->slot_mapping[token] < 0) return;
    int64_t block = s->slot_mapping[token] / c->block_size;
    int64_t slot = s->slot_mapping[token] % c->block_size;
    for (int64_t head = 0; head < c->kv_heads; head++) {
        char *key = skip(keys_of(c), key_offset(c, block, head, slot)).data;
        char *new_key = skip(row_of(&s->keys, token), head * c->key_dim).data;
        if (c->dtype == FLOAT32)
            scatter(key, new_key, c->key_dim, c->block_size, 4);
        else
            scatter(key, new_key, c->key_dim, c->block_size, 2);
        char *value = skip(values_of(c), value_offset(c, block, head, slot)).data;
        char *new_value = skip(row_of(&s->values, token), head * c->value_dim).data;
        memcpy(value, new_value, c->value_dim * element_size(c->dtype));
    }
}

void store(const Store *s, int64_t rows) {
    parallel_rows(rows, s->keys.columns + s->values.columns, store_token, s);
}

static void rotate(Span head, Span cos_sin, int64_t half) {
    for (int64_t i = 0; i < half; i += LANES) {
        vec a = read_at(head, i, half), b = read_at(skip(head, half), i, half);
        vec cos = read_at(cos_sin, i, half), sin = read_at(skip(cos_sin, half), i, half);
        write_at(head, i, half, a * cos - b * sin);
        write_at(skip(head, half), i, half, b * cos + a * sin);
    }
}

static void rope_and_store_token(const void *job, int64_t token) {
    const RopeAndStore *r = job;
    int64_t dim = r->store.cache.key_dim;
    int64_t keys_end = r->qkv.columns - r->store.values.columns;
    int64_t queries_end = keys_end - r->store.keys.columns;
    for (int64_t at = 0; at < keys_end; at += dim) {
        Span head = skip(row_of(&r->qkv, token), at);
        const Matrix *norm = at < queries_end ? &r->query_norm : &r->key_norm;
        if (norm->data) normalize(head, row_of(norm, 0), dim, r->eps, head);
        rotate(head, row_of(&r->cos_sin, r->positions[token]), dim / 2);
    }
    store_token(&r->store, token);
}

void rope_and_store(const RopeAndStore *r, int64_t rows) {
    parallel_rows(rows, r->qkv.columns, rope_and_store_token, r);
}
