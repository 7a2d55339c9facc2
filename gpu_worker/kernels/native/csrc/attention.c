// Paged attention, for prompts, decoding and drafts alike.
//
// A row's softmax is computed for each chunk of keys apart, and the chunks are merged from first
// to last, as in FlashAttention. A chunk that a row cannot see merges as exactly nothing. So a
// row gets the same bits whichever rows share its tile, and whichever threads take its chunks.
#include "attention.h"

#include "pool.h"

#define TILE_ROWS 96
// With fewer tiles than this to a thread, and small ones, each chunk becomes a task of its own.
#define TILES_PER_THREAD 4
#define MAX_SPLIT_ROWS 32

typedef struct {
    const Attention *attention;
    QueryTile *tiles;
    int64_t count;
    int64_t most_rows, most_chunks;  // of any tile
    void *partials;                  // [tiles, most_chunks, most_rows] when split, or NULL
} Job;

static int64_t row_count(const QueryTile *tile) { return tile->tokens * tile->group; }

static int64_t head_of(const QueryTile *tile, int64_t row) {
    return tile->kv_head * tile->group + row % tile->group;
}

static int64_t first_chunk(const Attention *a, const QueryTile *tile) {
    return first_visible(a, tile->first_position) / CHUNK;
}

static int64_t chunk_count(const Attention *a, const QueryTile *tile) {
    return ceil_div(tile->first_position + tile->tokens, CHUNK) - first_chunk(a, tile);
}

static void merge(Partial *into, const Partial *next, int64_t dim) {
    float top = into->top > next->top ? into->top : next->top;
    vec factors = vec_exp((vec){into->top - top, next->top - top});
    vec old_factor = splat(factors[0]), new_factor = splat(factors[1]);
    into->top = top;
    into->total = into->total * factors[0] + next->total * factors[1];
    for (int64_t i = 0; i < dim; i += LANES) {
        vec old = load_vec(into->weighted + i) * old_factor;
        store_vec(into->weighted + i, mul_add(load_vec(next->weighted + i), new_factor, old));
    }
}

static void write_row(const Attention *a, const QueryTile *tile, int64_t row, const Partial *sum) {
    int64_t dim = a->cache.value_dim, head = head_of(tile, row);
    Span out = skip(row_of(&a->out, tile->first_token + row / tile->group), head * dim);
    float factor = 1 / sum->total;
    if (is_float8(a->cache.dtype))
        factor *= value_scale(&a->cache, tile->kv_head) * float8_factor(a->cache.dtype);
    for (int64_t i = 0; i < dim; i += LANES)
        write_at(out, i, dim, load_vec(sum->weighted + i) * factor);
}

static void *split_partials(const Job *job, int64_t tile, int64_t chunk) {
    int64_t index = (tile * job->most_chunks + chunk) * job->most_rows;
    return partial_at(&job->attention->cache, job->partials, index);
}

static void run_chunk(const void *job_pointer, int64_t index) {
    const Job *job = job_pointer;
    const Attention *a = job->attention;
    int64_t number = index / job->most_chunks, chunk = index % job->most_chunks;
    const QueryTile *tile = &job->tiles[number];
    if (chunk >= chunk_count(a, tile)) return;
    Word *queries = scratch(SCRATCH_TASK, row_count(tile) * a->cache.key_dim * sizeof(Word));
    gather_queries(a, tile, queries);
    attend_chunk(a, tile, queries, (first_chunk(a, tile) + chunk) * CHUNK,
                 split_partials(job, number, chunk));
}

// Merges a tile's chunks, and first computes each unless `run_chunk` has.
static void attend_tile(const void *job_pointer, int64_t index) {
    const Job *job = job_pointer;
    const Attention *a = job->attention;
    const Cache *cache = &a->cache;
    const QueryTile *tile = &job->tiles[index];
    int64_t rows = row_count(tile), bytes = rows * partial_bytes(cache);
    char *sums = scratch(SCRATCH_TASK, 2 * bytes + rows * cache->key_dim * sizeof(Word));
    Word *queries = (Word *)(sums + 2 * bytes);
    if (!job->partials) gather_queries(a, tile, queries);

    memset(sums, 0, bytes);
    for (int64_t row = 0; row < rows; row++) {
        Partial *sum = partial_at(cache, sums, row);  // a sink is a first key, whose value is zero
        sum->top = a->sinks ? a->sinks[head_of(tile, row)] : -FLT_MAX;
        sum->total = a->sinks ? 1 : 0;
    }
    for (int64_t chunk = 0; chunk < chunk_count(a, tile); chunk++) {
        void *next = job->partials ? split_partials(job, index, chunk) : sums + bytes;
        if (!job->partials)
            attend_chunk(a, tile, queries, (first_chunk(a, tile) + chunk) * CHUNK, next);
        for (int64_t row = 0; row < rows; row++)
            merge(partial_at(cache, sums, row), partial_at(cache, next, row), cache->value_dim);
    }
    for (int64_t row = 0; row < rows; row++) write_row(a, tile, row, partial_at(cache, sums, row));
}

static void add_tiles(Job *job, int64_t request, int64_t kv_head, int64_t group) {
    const Attention *a = job->attention;
    int64_t end = a->query_start_loc[request + 1], step = max(TILE_ROWS / group, 1);
    for (int64_t token = a->query_start_loc[request]; token < end; token += step) {
        QueryTile tile = {
            .block_table = a->block_tables + request * a->block_table_stride,
            .kv_head = kv_head,
            .group = group,
            .first_token = token,
            .tokens = min(step, end - token),
            .first_position = a->seq_lens[request] - (end - token),
        };
        job->tiles[job->count++] = tile;
        job->most_rows = max(job->most_rows, row_count(&tile));
        job->most_chunks = max(job->most_chunks, chunk_count(a, &tile));
    }
}

static void zero_tokens(const Matrix *out, int64_t first, int64_t end) {
    for (int64_t token = first; token < end; token++)
        memset(row_of(out, token).data, 0, out->columns * element_size(out->dtype));
}

void attention(const Attention *a, int64_t rows) {
    const int32_t *starts = a->query_start_loc;
    int64_t requests = 0;
    while (requests < a->requests && starts[requests] < rows) requests++;
    int64_t kv_heads = a->cache.kv_heads, group = a->out.columns / a->cache.value_dim / kv_heads;
    Job job = {.attention = a, .tiles = scratch(SCRATCH_JOB, rows * kv_heads * sizeof(QueryTile))};
    // Head by head, so that a thread stays with the keys that it has in its cache.
    for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
        for (int64_t request = 0; request < requests; request++)
            if (a->seq_lens[request]) add_tiles(&job, request, kv_head, group);
    for (int64_t request = 0; request < requests; request++)
        if (!a->seq_lens[request]) zero_tokens(&a->out, starts[request], starts[request + 1]);
    zero_tokens(&a->out, starts[requests], rows);

    bool few = thread_count() > 1 && job.count < TILES_PER_THREAD * thread_count();
    if (few && job.most_chunks > 1 && job.most_rows <= MAX_SPLIT_ROWS) {
        int64_t tasks = job.count * job.most_chunks;
        job.partials = scratch(SCRATCH_JOB_DATA, tasks * job.most_rows * partial_bytes(&a->cache));
        parallel_for(tasks, run_chunk, &job);
    }
    parallel_for(job.count, attend_tile, &job);
}
