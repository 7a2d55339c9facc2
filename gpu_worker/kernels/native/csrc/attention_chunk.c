// Attention of a tile's rows over one chunk of keys: two products with a softmax between them.
//
// The cache keeps keys transposed, so a vector holds one element of several keys, and a score has
// a lane to itself. Both products then have the form of a `Strip`, with no sum across lanes.
//
// Unwritten slots may hold NaN, and a block table may hold junk behind a sliding window. So only
// blocks with a visible key are read, a hidden key's score is replaced (never multiplied by zero),
// and values that no row sees are left out.
#include <math.h>

#include "attention.h"
#include "pool.h"

// The right side of a product, wherever it lies. Vector v of row k is at rows[k] + columns[v].
typedef struct {
    const Word *base;
    int64_t *rows, *columns;
} Operand;

// out[r] = the sum over k from `first` to `end` of left[r][k] * right[k], for STRIP columns.
typedef struct {
    const Word *left;
    int64_t left_stride;
    Operand right;
    int64_t first, end;
    float *out;
    int64_t out_stride;
} Strip;

INLINE void multiply_strip(const Strip *s, int rows, bool pairs) {
    vec sums[STRIP_ROWS][STRIP_VECTORS];
    UNROLLED (r, rows)
        UNROLLED (v, STRIP_VECTORS) sums[r][v] = splat(0);
    for (int64_t k = s->first; k < s->end; k++) {
        vec right[STRIP_VECTORS];
        UNROLLED (v, STRIP_VECTORS)
            right[v] = load_vec(s->right.base + s->right.columns[v] + s->right.rows[k]);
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

__attribute__((noinline)) static void run_strip(const Strip *s, int rows, bool pairs) {
    // clang-format off
#define CASE(n) case n: pairs ? multiply_strip(s, n, HAS_PAIRS) : multiply_strip(s, n, false); break;
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
    // clang-format on
}

// Keys are counted from the start of the chunk. Some row sees each of those from `first` to `end`.
typedef struct {
    const Attention *attention;
    const QueryTile *tile;
    int64_t start, first, end;
    bool pairs;
    Operand keys, values;
} Chunk;

typedef int64_t Offset(const Cache *, int64_t block, int64_t head, int64_t slot);

INLINE int64_t locate(const Chunk *c, Offset *offset, int64_t key) {
    const Cache *cache = &c->attention->cache;
    int64_t position = c->start + key, shift = __builtin_ctzll(cache->block_size);
    int64_t block = c->tile->block_table[position >> shift];
    return offset(cache, block, c->tile->kv_head, position & (cache->block_size - 1));
}

INLINE vec as_pairs(vec first, vec second) { return (vec)((uvec)first >> 16 | (uvec)second); }

// The same from whole vectors of bfloat16, with nothing to widen or to check.
INLINE vec interleave(const char *first, const char *second) {
    hvec low, high;
    memcpy(&low, first, sizeof low);
    memcpy(&high, second, sizeof high);
    return (vec)(zero_extend(low) | zero_extend(high) << 16);
}

// Float32 keys in blocks of a vector or more are read where they lie.
static void point_at_keys(Chunk *c) {
    const Cache *cache = &c->attention->cache;
    c->keys.base = cache->keys;
    for (int64_t i = 0; i < cache->key_dim; i++) c->keys.rows[i] = i * cache->block_size;
    for (int64_t v = 0; v < CHUNK / LANES; v++) {
        int64_t nearest = min(max(v, c->first / LANES), (c->end - 1) / LANES);
        c->keys.columns[v] = locate(c, key_offset, nearest * LANES);
    }
}

// Others are copied into words, [vectors, key_dim, LANES].
static void copy_keys(Chunk *c, Word *words) {
    const Cache *cache = &c->attention->cache;
    int64_t size = cache->block_size, run = min(size, LANES), depth = cache->key_dim >> c->pairs;
    c->keys.base = words;
    for (int64_t i = 0; i < depth; i++) c->keys.rows[i] = i * LANES;
    for (int64_t v = 0; v < CHUNK / LANES; v++)
        c->keys.columns[v] = min(max(v, c->first / LANES), (c->end - 1) / LANES) * depth * LANES;
    for (int64_t key = c->first / run * run; key < c->end; key += run) {
        Span from = skip(keys_of(cache), locate(c, key_offset, key));
        Word *to = words + c->keys.columns[key / LANES] + key % LANES;
        if (HAS_PAIRS && c->pairs && run == LANES) {
            for (int64_t i = 0; i < depth; i++, from.data += 4 * size)
                store_vec(to + i * LANES, interleave(from.data, from.data + 2 * size));
            continue;
        }
        for (int64_t i = 0; i < depth; i++, from = skip(from, size << c->pairs)) {
            vec word = read_at(from, 0, run);
            if (c->pairs) word = as_pairs(word, read_at(skip(from, size), 0, run));
            write_at(floats(to + i * LANES), 0, run, word);
        }
    }
}

static void point_at_values(Chunk *c) {
    c->values.base = c->attention->cache.values;
    for (int64_t key = c->first; key < c->end; key++)
        c->values.rows[key] = locate(c, value_offset, key);
}

// A pair is the same element of two neighbouring values, and zero for one that is not visible.
static void copy_values(Chunk *c, Word *words) {
    const Cache *cache = &c->attention->cache;
    int64_t dim = cache->value_dim, width = round_up(dim, LANES);
    c->values.base = words;
    for (int64_t row = c->first >> c->pairs; row << c->pairs < c->end; row++) {
        Word *to = words + (c->values.rows[row] = row * width);
        int64_t key = row << c->pairs;
        Span from = skip(values_of(cache), locate(c, value_offset, max(key, c->first)));
        if (!(HAS_PAIRS && c->pairs)) {
            for (int64_t i = 0; i < dim; i += LANES) store_vec(to + i, read_at(from, i, dim));
            continue;
        }
        Span next = skip(values_of(cache), locate(c, value_offset, min(key + 1, c->end - 1)));
        int64_t from_end = key < c->first ? 0 : dim, next_end = key + 1 < c->end ? dim : 0;
        int64_t i = 0;
        for (; i + LANES <= min(from_end, next_end); i += LANES)
            store_vec(to + i, interleave(from.data + 2 * i, next.data + 2 * i));
        for (; i < dim; i += LANES)
            store_vec(to + i, as_pairs(read_at(from, i, from_end), read_at(next, i, next_end)));
    }
}

// Blocks lie anywhere in the pool, so the processor cannot guess what a copy will read next.
// Float32 is not copied, and its products keep enough loads in flight by themselves.
static void prefetch_blocks(const Chunk *c, Span stored, Offset *offset, int64_t dim) {
    const Cache *cache = &c->attention->cache;
    int64_t size = cache->block_size, bytes = size * dim * element_size(cache->dtype);
    if (size > CHUNK || cache->dtype == FLOAT32) return;
    for (int64_t key = c->first / size * size; key < c->end; key += size) {
        const char *block = skip(stored, locate(c, offset, key)).data;
        for (int64_t at = 0; at < bytes; at += 64) prefetch(block + at);
    }
}

static void find_operands(Chunk *c) {
    const Cache *cache = &c->attention->cache;
    int64_t key_words = CHUNK * cache->key_dim,
            value_words = CHUNK * round_up(cache->value_dim, LANES);
    int64_t vectors = round_up(cache->value_dim, STRIP) / LANES;
    int64_t offsets = cache->key_dim + CHUNK / LANES + CHUNK + vectors;
    Word *words = scratch(SCRATCH_OPERANDS,
                          (key_words + value_words) * sizeof(Word) + offsets * sizeof(int64_t));
    c->keys.rows = (int64_t *)(words + key_words + value_words);
    c->keys.columns = c->keys.rows + cache->key_dim;
    c->values.rows = c->keys.columns + CHUNK / LANES;
    c->values.columns = c->values.rows + CHUNK;
    for (int64_t v = 0; v < vectors; v++)
        c->values.columns[v] = min(v, (cache->value_dim - 1) / LANES) * LANES;

    bool wide = cache->dtype == FLOAT32;
    wide && cache->block_size >= LANES ? point_at_keys(c) : copy_keys(c, words);
    wide && cache->value_dim % LANES == 0 ? point_at_values(c) : copy_values(c, words + key_words);
}

// Scales, caps and masks one row's scores for the keys from `first` to `end`. Gives the highest.
INLINE float finish_scores(const Chunk *c, int64_t position, int64_t first, int64_t end,
                           float *scores) {
    const Attention *a = c->attention;
    int32_t oldest = first_visible(a, position) - c->start, newest = position - c->start;
    float scale = a->scale, cap = a->softcap;
    vec tops = splat(-FLT_MAX);
    for (int64_t key = first; key < end; key += LANES) {
        vec score = load_vec(scores + key) * scale;
        if (cap) score = cap - 2 * cap / (1 + vec_exp(score * (2 / cap)));  // cap * tanh(x / cap)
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
    Strip strip = {queries + row * cache->key_dim, cache->key_dim, c->keys, 0,
                   cache->key_dim >> c->pairs,     NULL,           CHUNK};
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

    strip = (Strip){scores[0],
                    CHUNK,
                    c->values,
                    first >> c->pairs,
                    (end + c->pairs) >> c->pairs,
                    NULL,
                    partial_bytes(cache) / sizeof(float)};
    for (int64_t i = 0; i < cache->value_dim; i += STRIP) {
        strip.right.columns = c->values.columns + i / LANES;
        strip.out = partial_at(cache, partials, row)->weighted + i;
        run_strip(&strip, rows, c->pairs);
    }
}

static bool in_pairs(const Cache *cache) {
    return uses_pairs(cache->dtype) && cache->key_dim % 2 == 0;
}

void gather_queries(const Attention *a, const QueryTile *tile, Word *queries) {
    int64_t dim = a->cache.key_dim;
    for (int64_t token = tile->first_token; token < tile->first_token + tile->tokens; token++) {
        for (int64_t head = 0; head < tile->group; head++, queries += dim) {
            Span query =
                skip(row_of(&a->queries, token), (tile->kv_head * tile->group + head) * dim);
            if (in_pairs(&a->cache))
                memcpy(queries, query.data, dim * element_size(BFLOAT16));
            else
                for (int64_t i = 0; i < dim; i += LANES)
                    write_at(floats(queries), i, dim, read_at(query, i, dim));
        }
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
    prefetch_blocks(&chunk, keys_of(&a->cache), key_offset, a->cache.key_dim);
    prefetch_blocks(&chunk, values_of(&a->cache), value_offset, a->cache.value_dim);
    find_operands(&chunk);
    for (int64_t row = 0, rows = tile->tokens * tile->group; row < rows; row += STRIP_ROWS)
        attend_rows(&chunk, queries, row, min(STRIP_ROWS, rows - row), partials);
}
