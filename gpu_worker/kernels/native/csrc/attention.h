// What the parts of attention share. `attention.c` divides the work and merges the results,
// `attention_operands.c` fetches from the paged cache, and `attention_chunk.c` does the arithmetic.
#pragma once

#include <float.h>

#include "cache.h"

// Keys are taken in chunks that start at multiples of CHUNK positions, whatever the batch.
#define CHUNK 128

// Consecutive tokens of one request, with the query heads that share one KV head. Each pair of a
// token and such a head is a *row*, and all the rows read the same keys and values.
typedef struct {
    const int32_t *block_table;
    int64_t kv_head;
    int64_t group;  // query heads to a KV head
    int64_t first_token, tokens;
    int64_t first_position;
} QueryTile;

// One row's attention over some of its keys, before the division by `total`.
typedef struct {
    float top;                      // the highest score; -FLT_MAX while there is none
    float total;                    // the sum of e^(score - top)
    _Alignas(64) float weighted[];  // the sum of e^(score - top) * value
} Partial;

// The innermost loop computes up to STRIP_ROWS rows by STRIP_VECTORS vectors, all in registers.
#define STRIP_ROWS 6
#define STRIP_VECTORS (REGISTERS / 8)
#define STRIP (STRIP_VECTORS * LANES)

INLINE int64_t partial_bytes(const Cache *cache) {
    return sizeof(Partial) + round_up(round_up(cache->value_dim, STRIP) * sizeof(float), 64);
}

INLINE Partial *partial_at(const Cache *cache, void *partials, int64_t index) {
    return (Partial *)((char *)partials + index * partial_bytes(cache));
}

// The first position that the token at `position` attends to.
INLINE int64_t first_visible(const Attention *a, int64_t position) {
    return a->window ? max(position + 1 - a->window, 0) : 0;
}

INLINE bool in_pairs(const Cache *cache) {
    return uses_pairs(cache->dtype) && cache->key_dim % 2 == 0;
}

// The right side of a product, wherever it lies. Vector v of row k is at rows[k] + columns[v].
typedef struct {
    const void *base;
    int64_t dtype;  // FLOAT32 for words, or that of a float8 cache which is read in place
    int64_t *rows, *columns;
} Operand;

// Keys are counted from the start of the chunk. Some row sees each of those from `first` to `end`.
typedef struct {
    const Attention *attention;
    const QueryTile *tile;
    int64_t start, first, end;
    bool pairs;
    Operand keys, values;
    int64_t to_values;  // bytes from keys that are read in place to their block's values; else 0
} Chunk;

// Fills in the chunk's keys and values.
void find_operands(Chunk *chunk);

// The tile's queries as words, [rows, key_dim], written to `queries`.
void gather_queries(const Attention *a, const QueryTile *tile, Word *queries);

// Fills in a Partial for each of the tile's rows, over the chunk that starts at position `start`.
void attend_chunk(const Attention *a, const QueryTile *tile, const Word *queries, int64_t start,
                  void *partials);
