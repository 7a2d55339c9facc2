// Attention of a tile's rows over one chunk of keys: two products with a softmax between them.
//
// The cache keeps keys transposed, so a vector holds one element of several keys, and a score has
// a lane to itself. Both products then have the form of a `Strip`, with no sum across lanes.
//
// Unwritten slots may hold NaN. So a hidden key's score is replaced, never multiplied by zero, and
// values that no row sees are left out.
#include <math.h>

#include "activations.h"
#include "attention.h"

#define PREFETCH_BYTES 1024

// out[r] = the sum over k from `first` to `end` of left[r][k] * right[k], for STRIP columns.
typedef struct {
    const Word *left;
    int64_t left_stride;
    Operand right;
    int64_t first, end;
    float *out;
    int64_t out_stride;
    int64_t to_values;  // the chunk's, for the first strip to read these keys; else 0
} Strip;

INLINE void multiply_strip(const Strip *s, int rows, int64_t dtype, bool pairs, bool fetches) {
    vec sums[STRIP_ROWS][STRIP_VECTORS];
    UNROLLED (r, rows)
        UNROLLED (v, STRIP_VECTORS) sums[r][v] = splat(0);
    for (int64_t k = s->first; k < s->end; k++) {
        vec right[STRIP_VECTORS];
        UNROLLED (v, STRIP_VECTORS) {
            int64_t size = element_size(dtype);
            const char *at = s->right.base;
            at += (s->right.columns[v] + s->right.rows[k]) * size;
            right[v] = is_float8(dtype) ? load_float8(at, dtype) : load_vec(at);
            if (fetches && v * LANES * size % 64 == 0) {
                if (!is_float8(dtype)) prefetch(at + PREFETCH_BYTES);
                prefetch(at + s->to_values);
            }
        }
        UNROLLED (r, rows) {
            vec left = splat(s->left[r * s->left_stride + k]);
            UNROLLED (v, STRIP_VECTORS)
                sums[r][v] = (pairs ? mul_add_pairs : mul_add)(left, right[v], sums[r][v]);
        }
    }
    float *out = s->out;
    int64_t stride = s->out_stride;
    UNROLLED (r, rows)
        UNROLLED (v, STRIP_VECTORS) store_vec(out + r * stride + v * LANES, sums[r][v]);
}

INLINE void multiply_as(const Strip *s, int rows, int64_t dtype) {
    if (s->to_values)
        multiply_strip(s, rows, dtype, false, true);
    else
        multiply_strip(s, rows, dtype, false, false);
}

INLINE void multiply_rows(const Strip *s, int rows, bool pairs) {
    if (HAS_PAIRS && pairs)
        multiply_strip(s, rows, FLOAT32, true, false);
    else if (s->right.dtype == FLOAT8_E4M3)
        multiply_as(s, rows, FLOAT8_E4M3);
    else if (s->right.dtype == FLOAT8_E5M2)
        multiply_as(s, rows, FLOAT8_E5M2);
    else
        multiply_as(s, rows, FLOAT32);
}

__attribute__((noinline)) static void run_strip(const Strip *s, int rows, bool pairs) {
    // clang-format off
#define CASE(n) case n: multiply_rows(s, n, pairs); break;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
    // clang-format on
}

// Scales, caps and masks one row's scores for the keys from `first` to `end`. Gives the highest.
INLINE float finish_scores(const Chunk *c, int64_t position, int64_t first, int64_t end,
                           float *scores) {
    const Attention *a = c->attention;
    int32_t oldest = first_visible(a, position) - c->start, newest = position - c->start;
    float scale = a->scale, cap = a->softcap;
    if (is_float8(a->cache.dtype))
        scale *= key_scale(&a->cache, c->tile->kv_head) * float8_factor(a->cache.dtype);
    vec tops = splat(-FLT_MAX);
    for (int64_t key = first; key < end; key += LANES) {
        vec score = load_vec(scores + key) * scale;
        if (cap) score = capped(score, cap);
        if (key < oldest || key + LANES - 1 > newest) {
            ivec keys = lane_indices(key);
            score = blend((keys >= oldest) & (keys <= newest), score, splat(-INFINITY));
        }
        store_vec(scores + key, score);
        tops = vec_max(score, tops);
    }
    return max_lanes(tops);
}

// Overwrites scores with e^(score - top), as words. Gives their sum.
INLINE float exponentiate(float *scores, int64_t first, int64_t end, float top, bool pairs) {
    Span weights = {(char *)scores, HAS_PAIRS && pairs ? BFLOAT16 : FLOAT32};
    vec totals = splat(0);
    for (int64_t key = first; key < end; key += LANES) {
        vec weight = vec_exp(load_vec(scores + key) - top);
        totals += weight;
        write_at(weights, key, key + LANES, weight);
    }
    return sum_lanes(totals);
}

static void attend_rows(const Chunk *c, const Word *queries, int64_t row, int rows,
                        void *partials) {
    const Cache *cache = &c->attention->cache;
    int64_t positions[STRIP_ROWS];
    for (int r = 0; r < rows; r++)
        positions[r] = c->tile->first_position + (uint32_t)(row + r) / (uint32_t)c->tile->group;
    int64_t first = max(first_visible(c->attention, positions[0]) - c->start, 0);
    int64_t end = max(min(positions[rows - 1] + 1 - c->start, CHUNK), 0);
    if (first >= end) first = end = 0;

    _Alignas(64) float scores[STRIP_ROWS][CHUNK];
    Strip strip = {
        .left = queries + row * cache->key_dim,
        .left_stride = cache->key_dim,
        .right = c->keys,
        .end = cache->key_dim >> c->pairs,
        .out_stride = CHUNK,
        .to_values = row ? 0 : c->to_values,
    };
    for (int64_t key = first / STRIP * STRIP; key < end; key += STRIP) {
        strip.right.columns = c->keys.columns + key / LANES;
        strip.out = scores[0] + key;
        run_strip(&strip, rows, c->pairs);
    }
    int64_t aligned = first / LANES * LANES;
    for (int r = 0; r < rows; r++)
        partial_at(cache, partials, row + r)->top =
            finish_scores(c, positions[r], aligned, end, scores[r]);
    for (int r = 0; r < rows; r++) {
        Partial *partial = partial_at(cache, partials, row + r);
        partial->total = exponentiate(scores[r], aligned, end, partial->top, c->pairs);
    }

    strip = (Strip){
        .left = scores[0],
        .left_stride = CHUNK,
        .right = c->values,
        .first = first >> c->pairs,
        .end = (end + c->pairs) >> c->pairs,
        .out_stride = partial_bytes(cache) / sizeof(float),
    };
    for (int64_t i = 0; i < cache->value_dim; i += STRIP) {
        strip.right.columns = c->values.columns + i / LANES;
        strip.out = partial_at(cache, partials, row)->weighted + i;
        run_strip(&strip, rows, c->pairs);
    }
}

void attend_chunk(const Attention *a, const QueryTile *tile, const Word *queries, int64_t start,
                  void *partials) {
    Chunk chunk = {
        .attention = a,
        .tile = tile,
        .start = start,
        .first = max(first_visible(a, tile->first_position) - start, 0),
        .end = min(tile->first_position + tile->tokens - start, CHUNK),
        .pairs = in_pairs(&a->cache),
    };
    find_operands(&chunk);
    for (int64_t row = 0, rows = tile->tokens * tile->group; row < rows; row += STRIP_ROWS)
        attend_rows(&chunk, queries, row, min(STRIP_ROWS, rows - row), partials);
}
