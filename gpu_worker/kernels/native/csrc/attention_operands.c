// Brings queries, keys and values into the form that attention's products read: words.
//
// Float32 keys and values usually have that form in the cache, and are only pointed at. Others are
// widened or paired into scratch memory, once for all the rows of a tile. But a tile of few rows
// would read that copy only once, so its products widen float8 themselves, to the same bits.
//
// A block table may hold junk behind a sliding window, so only blocks with a visible key are looked
// up.
#include "attention.h"
#include "pool.h"

typedef int64_t Offset(const Cache *, int64_t block, int64_t head, int64_t slot);

INLINE int64_t locate(const Chunk *c, Offset *offset, int64_t key) {
    const Cache *cache = &c->attention->cache;
    int64_t position = c->start + key, shift = __builtin_ctzll(cache->block_size);
    int64_t block = c->tile->block_table[position >> shift];
    return offset(cache, block, c->tile->kv_head, position & (cache->block_size - 1));
}

INLINE vec read_stored(Span span, int64_t index, int64_t end, bool float8) {
    return float8 ? read_float8(span, index, end) : read_at(span, index, end);
}

INLINE vec as_pairs(vec first, vec second) { return (vec)((uvec)first >> 16 | (uvec)second); }

// The same from whole vectors of bfloat16, with nothing to widen or to check.
INLINE vec interleave(const char *first, const char *second) {
    hvec low, high;
    memcpy(&low, first, sizeof low);
    memcpy(&high, second, sizeof high);
    return (vec)(zero_extend(low) | zero_extend(high) << 16);
}

// Keys in blocks of a vector or more can be read where they lie.
static void point_at_keys(Chunk *c) {
    const Cache *cache = &c->attention->cache;
    c->keys.base = cache->keys;
    c->keys.dtype = cache->dtype;
    if (cache->key_dim == cache->value_dim)
        c->to_values = values_of(cache).data - keys_of(cache).data;
    for (int64_t i = 0; i < cache->key_dim; i++) c->keys.rows[i] = i * cache->block_size;
    for (int64_t v = 0; v < CHUNK / LANES; v++) {
        int64_t nearest = min(max(v, c->first / LANES), (c->end - 1) / LANES);
        c->keys.columns[v] = locate(c, key_offset, nearest * LANES);
    }
}

// Others are copied into words, [vectors, depth, LANES].
static void point_at_copy(Chunk *c, const Word *words, int64_t depth) {
    c->keys.base = words;
    for (int64_t i = 0; i < depth; i++) c->keys.rows[i] = i * LANES;
    for (int64_t v = 0; v < CHUNK / LANES; v++)
        c->keys.columns[v] = min(max(v, c->first / LANES), (c->end - 1) / LANES) * depth * LANES;
}

INLINE void copy_keys(Chunk *c, Word *words, bool float8) {
    const Cache *cache = &c->attention->cache;
    int64_t size = cache->block_size, run = min(size, LANES), depth = cache->key_dim >> c->pairs;
    point_at_copy(c, words, depth);
    for (int64_t key = c->first / run * run; key < c->end; key += run) {
        Span from = skip(keys_of(cache), locate(c, key_offset, key));
        Word *to = words + c->keys.columns[key / LANES] + key % LANES;
        if (HAS_PAIRS && c->pairs && run == LANES) {
            for (int64_t i = 0; i < depth; i++, from.data += 4 * size)
                store_vec(to + i * LANES, interleave(from.data, from.data + 2 * size));
            continue;
        }
        for (int64_t i = 0; i < depth; i++, from = skip(from, size << c->pairs)) {
            vec word = read_stored(from, 0, run, float8);
            if (c->pairs) word = as_pairs(word, read_at(skip(from, size), 0, run));
            write_at(floats(to + i * LANES), 0, run, word);
        }
    }
}

// A latent is stored once, the way a value is. So as a key it has to be transposed.
INLINE void transpose_latents(Chunk *c, Word *words, bool float8) {
    const Cache *cache = &c->attention->cache;
    int64_t depth = cache->key_dim >> c->pairs;
    point_at_copy(c, words, depth);
    for (int64_t key = c->first / LANES * LANES; key < c->end; key += LANES) {
        Span from[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            int64_t visible = min(max(key + lane, c->first), c->end - 1);
            from[lane] = skip(keys_of(cache), locate(c, value_offset, visible));
            if (c->pairs) from[lane].dtype = FLOAT32;  // a pair moves as one word
        }
        Word *to = words + c->keys.columns[key / LANES];
        for (int64_t i = 0; i < depth; i += LANES) {
            vec rows[LANES];
            UNROLLED (lane, LANES) rows[lane] = read_stored(from[lane], i, depth, float8);
            transpose(rows);
            UNROLLED (row, LANES)
                if (i + row < depth) store_vec(to + (i + row) * LANES, rows[row]);
        }
    }
}

static void point_at_values(Chunk *c) {
    c->values.base = c->attention->cache.values;
    c->values.dtype = c->attention->cache.dtype;
    for (int64_t key = c->first; key < c->end; key++)
        c->values.rows[key] = locate(c, value_offset, key);
}

// A pair is the same element of two neighbouring values, and zero for one that is not visible.
INLINE void copy_values(Chunk *c, Word *words, bool float8) {
    const Cache *cache = &c->attention->cache;
    int64_t dim = cache->value_dim, width = round_up(dim, LANES);
    c->values.base = words;
    for (int64_t row = c->first >> c->pairs; row << c->pairs < c->end; row++) {
        Word *to = words + (c->values.rows[row] = row * width);
        int64_t key = row << c->pairs;
        Span from = skip(values_of(cache), locate(c, value_offset, max(key, c->first)));
        if (!(HAS_PAIRS && c->pairs)) {
            for (int64_t i = 0; i < dim; i += LANES)
                store_vec(to + i, read_stored(from, i, dim, float8));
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
// A product that reads keys in place fetches their values itself, and in float32 later keys too.
static void prefetch_blocks(const Chunk *c, Span stored, Offset *offset, int64_t dim) {
    const Cache *cache = &c->attention->cache;
    int64_t size = cache->block_size, bytes = size * dim * element_size(cache->dtype);
    if (size > CHUNK || cache->dtype == FLOAT32) return;
    for (int64_t key = c->first / size * size; key < c->end; key += size) {
        const char *block = skip(stored, locate(c, offset, key)).data;
        for (int64_t at = 0; at < bytes; at += 64) prefetch(block + at);
    }
}

INLINE void find(Chunk *c, bool float8) {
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

    bool in_place =
        float8 ? c->tile->tokens * c->tile->group <= STRIP_ROWS : cache->dtype == FLOAT32;
    if (is_latent(cache)) {
        prefetch_blocks(c, keys_of(cache), value_offset, cache->key_dim);
        transpose_latents(c, words, float8);
    } else {
        prefetch_blocks(c, keys_of(cache), key_offset, cache->key_dim);
        if (in_place && cache->block_size >= LANES) {
            point_at_keys(c);
        } else {
            prefetch_blocks(c, values_of(cache), value_offset, cache->value_dim);
            copy_keys(c, words, float8);
        }
    }
    if (in_place && cache->value_dim % LANES == 0)
        point_at_values(c);
    else
        copy_values(c, words + key_words, float8);
}

void find_operands(Chunk *c) {
    is_float8(c->attention->cache.dtype) ? find(c, true) : find(c, false);
}

INLINE void copy_query(Span from, int64_t count, Span to, bool pairs) {
    if (pairs)
        memcpy(to.data, from.data, count * element_size(BFLOAT16));
    else
        for (int64_t i = 0; i < count; i += LANES) write_at(to, i, count, read_at(from, i, count));
}

void gather_queries(const Attention *a, const QueryTile *tile, Word *queries) {
    bool pairs = in_pairs(&a->cache);
    int64_t dim = a->cache.key_dim, rope = is_latent(&a->cache) ? dim - a->cache.value_dim : 0;
    int64_t plain = dim - rope, first_head = tile->kv_head * tile->group;
    for (int64_t token = tile->first_token; token < tile->first_token + tile->tokens; token++) {
        for (int64_t head = first_head; head < first_head + tile->group; head++, queries += dim) {
            Span to = {(char *)queries, pairs ? BFLOAT16 : FLOAT32};
            copy_query(skip(row_of(&a->queries, token), head * plain), plain, to, pairs);
            if (!rope) continue;
            Span turned = skip(row_of(&a->rope_queries, token), head * rope);
            copy_query(turned, rope, skip(to, plain), pairs);
        }
    }
}
