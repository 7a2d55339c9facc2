// GEMM and GEMV: x @ weight.T over packed weights.
//
// The innermost loop multiplies a *tile* of up to TILE_ROWS rows by one panel, with every sum in
// a register. With few rows the time goes to reading the panel from memory, so a full tile costs
// little more than one row. With many, tiles are grouped in *blocks* that stay in the L2 cache
// while the panels pass by. Each output is always summed from its first input to its last, so
// neither tiles, blocks nor threads change a bit of it. Quantised weights share the division into
// tasks, and have their own loops in `quantized_matmul.c`.
#include "matmul.h"

#include "amx.h"
#include "pool.h"
#include "quantized_matmul.h"

#define BLOCK_BYTES (256 * 1024)
#define MIN_BLOCK_TILES 4
#define AMX_BLOCK_BYTES (768 * 1024)  // every core with that unit has 2 MB of L2
#define TASK_PRODUCTS 65536
#define MIN_TASKS_PER_THREAD 8
#define PREFETCH_BYTES 4096
#define PREFETCH_BYTES_ONE_ROW 1536

// One vector of a panel's weights for the first or second of two inputs.
INLINE vec weights_at(const char *panel, int storage, int second, int v) {
    if (storage != BFLOAT16)
        return read_at((Span){(char *)panel, storage}, second * PANEL + v * LANES, 2 * PANEL);
    vec pairs = load_vec(panel + v * sizeof(vec));
    return second ? second_of_pairs(pairs) : first_of_pairs(pairs);
}

INLINE void multiply_tile(const Tile *tile, int rows, int storage, bool pairs) {
    const int64_t step = 2 * PANEL * element_size(storage);
    const int words = pairs ? 1 : 2;  // that hold two inputs of one row
    const char *panel = tile->panel, *ahead = tile->ahead;
    vec sums[TILE_ROWS][PANEL_VECTORS];
    UNROLLED (r, rows)
        UNROLLED (v, PANEL_VECTORS) sums[r][v] = splat(0);

    for (int64_t line = 0; line < tile->lines; line++) {
        const Word *first = tile->x + line * rows * LINE;
#pragma GCC unroll 1
        for (const Word *x = first; x < first + LINE; x += words) {
            UNROLLED (i, (step + 63) / 64) prefetch(ahead + 64 * i);
            UNROLLED (word, words) {
                vec w[PANEL_VECTORS];
                UNROLLED (v, PANEL_VECTORS)
                    w[v] = pairs ? load_vec(panel + v * sizeof(vec))
                                 : weights_at(panel, storage, word, v);
                UNROLLED (r, rows) {
                    vec input = splat(x[r * LINE + word]);
                    UNROLLED (v, PANEL_VECTORS)
                        sums[r][v] = (pairs ? mul_add_pairs : mul_add)(input, w[v], sums[r][v]);
                }
            }
            panel += step;
            ahead += tile->ahead_step;
        }
    }
    UNROLLED (r, rows)
        UNROLLED (v, PANEL_VECTORS) store_vec(tile->sums + r * PANEL + v * LANES, sums[r][v]);
}

// Registers cannot be indexed, so each number of rows and each storage gets a loop of its own.
INLINE void multiply_rows(const Tile *tile, int rows, int storage, bool pairs) {
    if (HAS_PAIRS && pairs)
        multiply_tile(tile, rows, BFLOAT16, true);
    else if (storage == BFLOAT16)
        multiply_tile(tile, rows, BFLOAT16, false);
    else if (storage == FLOAT16)
        multiply_tile(tile, rows, FLOAT16, false);
    else
        multiply_tile(tile, rows, FLOAT32, false);
}

__attribute__((noinline)) static void run_tile(const Tile *tile, int rows, int storage,
                                               bool pairs) {
    // clang-format off
#define CASE(n) case n: if (n <= TILE_ROWS) multiply_rows(tile, n, storage, pairs); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
    }
    // clang-format on
}

static bool in_pairs(const Product *p) {
    return uses_pairs(p->linear.x.dtype) && p->linear.weight.storage == BFLOAT16;
}

INLINE bool on_amx(const Product *p) { return HAS_AMX && p->linear.weight.storage == BFLOAT16; }

INLINE bool quantized(const Product *p) { return is_quantized(&p->linear.weight); }

static int64_t words_per_row(const Product *p) {
    if (quantized(p)) return rounded_words_per_row(&p->linear.weight);
    int64_t inputs = padded_inputs(&p->linear.weight);
    return on_amx(p) ? inputs / 2 * amx_parts(p->linear.x.dtype) : inputs / (in_pairs(p) ? 2 : 1);
}

static int64_t most_rows(const Product *p) {
    return quantized(p) ? QUANTIZED_ROWS : on_amx(p) ? AMX_ROWS : TILE_ROWS;
}

// Rows are spread evenly: 16 of them make two tiles of 8, not one of 12 and one of 4.
static int64_t first_row(const Product *p, int64_t tile) { return tile * p->rows / p->tiles; }
static int64_t first_tile(const Product *p, int64_t block) { return block * p->tiles / p->blocks; }

// Copies one tile's rows of x into the order of `Tile.x`.
static void pack_tile(const Product *p, int64_t tile, Word *to) {
    int64_t first = first_row(p, tile), rows = first_row(p, tile + 1) - first;
    int64_t inputs = p->linear.weight.inputs, words = words_per_row(p);
    bool pairs = in_pairs(p);
    for (int64_t r = 0; r < rows; r++) {
        Span x = row_of(&p->linear.x, p->x_rows ? p->x_rows[first + r] : first + r);
        if (quantized(p)) {
            round_row(&p->linear.weight, x, p->linear.x.columns, r, rows, to);
            continue;
        }
        if (on_amx(p)) {
            int64_t parts = amx_parts(x.dtype);
            amx_pack_row(x, inputs, to + r * parts * LINE, rows * parts * LINE);
            continue;
        }
        for (int64_t i = 0; i < words; i += LANES) {
            Word *at = to + (i / LINE * rows + r) * LINE + i % LINE;
            if (!pairs) {
                store_vec(at, read_at(x, i, inputs));
            } else if (2 * (i + LANES) <= inputs) {
                store_vec(at, load_vec(skip(x, 2 * i).data));
            } else {
                store_vec(at, splat(0));
                memcpy(at, skip(x, 2 * i).data, 2 * max(inputs - 2 * i, 0));
            }
        }
    }
}

typedef struct {
    const Product *products;
    int64_t count;
    uint64_t number;  // no two jobs have the same
} Job;

// Each thread packs the block that it works on into its own cache, and keeps it for its next task.
static const Word *packed_block(const Job *job, const Product *p, int64_t block) {
    static _Thread_local struct {
        uint64_t job;
        const Product *product;
        int64_t block;
        Word *words;
    } held;
    if (held.job == job->number && held.product == p && held.block == block) return held.words;
    int64_t first = first_tile(p, block), end = first_tile(p, block + 1), words = words_per_row(p);
    int64_t bytes = (end - first) * most_rows(p) * words * sizeof(Word);
    Word *packed = scratch(SCRATCH_PACKED, bytes + AMX_OVERREAD_BYTES);
    if (on_amx(p)) amx_configure();
    for (int64_t tile = first; tile < end; tile++)
        pack_tile(p, tile, packed + (first_row(p, tile) - first_row(p, first)) * words);
    held.job = job->number, held.product = p, held.block = block;
    return held.words = packed;
}

// The part of the output that one tile and one panel fill.
static Matrix out_window(const Linear *l, int64_t row, int64_t panel) {
    int64_t first = panel * PANEL, width = min(PANEL, l->weight.outputs - first);
    return (Matrix){skip(row_of(&l->out, row), first).data, l->out.dtype, width, l->out.stride};
}

INLINE void write_sums(Matrix out, int64_t width, int64_t rows, const float *sums,
                       const float *bias) {
    for (int64_t r = 0; r < rows; r++) {
        for (int64_t i = 0; i < width; i += LANES) {
            vec sum = load_vec(sums + r * PANEL + i);
            write_at(row_of(&out, r), i, width, bias ? sum + read_at(floats(bias), i, width) : sum);
        }
    }
}

static void scale_sums(float *sums, int64_t width, int64_t rows, const float *scales) {
    for (int64_t i = 0; i < width; i += LANES) {
        vec scale = read_at(floats(scales), i, width);
        for (float *at = sums + i; at < sums + rows * PANEL; at += PANEL)
            store_vec(at, load_vec(at) * scale);
    }
}

INLINE void prefetch_window(Matrix out, int64_t rows) {
    for (int64_t r = 0; r < rows; r++) {
        __builtin_prefetch(row_of(&out, r).data, 1);
        __builtin_prefetch(skip(row_of(&out, r), out.columns - 1).data, 1);
    }
}

INLINE void write_window(Matrix out, int64_t rows, const float *sums, const float *bias) {
    if (out.columns == PANEL)
        write_sums(out, PANEL, rows, sums, bias);  // a constant width unrolls
    else
        write_sums(out, out.columns, rows, sums, bias);
}

// A block is one tile here, since all its rows share the unpacking of a panel.
static void run_quantized(const Product *p, const Word *x, int64_t tile, int64_t first_panel) {
    const Linear *l = &p->linear;
    const PackedWeight *weight = &l->weight;
    int64_t row = first_row(p, tile), rows = first_row(p, tile + 1) - row;
    int64_t bytes = quantized_panel_bytes(weight);
    int64_t end = min(first_panel + p->task_panels, panel_count(weight));
    _Alignas(64) float sums[QUANTIZED_ROWS * PANEL];
    for (int64_t panel = first_panel; panel < end; panel++) {
        Matrix out = out_window(l, row, panel);
        prefetch_window(out, rows);
        multiply_quantized(weight, (const char *)weight->panels + panel * bytes, x, rows, sums);
        if (weight->scales) scale_sums(sums, out.columns, rows, weight->scales + panel * PANEL);
        write_window(out, rows, sums, l->bias ? l->bias + panel * PANEL : NULL);
    }
}

static void run_floats(const Product *p, const Word *x, int64_t block, int64_t panel) {
    const PackedWeight *weight = &p->linear.weight;
    int64_t first = first_tile(p, block), tiles = first_tile(p, block + 1) - first;
    int64_t bytes = panel_bytes(weight), words = words_per_row(p);

    const float *bias = p->linear.bias ? p->linear.bias + panel * PANEL : NULL;
    _Alignas(64) float sums[(HAS_AMX ? AMX_PARTS * AMX_ROWS : TILE_ROWS) * PANEL];
    int64_t parts = on_amx(p) ? amx_parts(p->linear.x.dtype) : 1;
    Tile tile = {.x = x, .lines = words / parts / LINE, .sums = sums};
    tile.panel = (const char *)weight->panels + panel * bytes;
    // A lone pass fetches just ahead of itself. Several share out the fetching of the next panel,
    // so that memory stays busy while they reread this one from the cache.
    tile.ahead_step = ceil_div(2 * PANEL * element_size(weight->storage), tiles);
    int64_t distance = p->rows == 1 ? PREFETCH_BYTES_ONE_ROW : PREFETCH_BYTES;
    bool one_pass = tiles == 1 && p->rows * parts <= AMX_ROWS;
    for (int64_t t = 0; t < tiles; t++) {
        int64_t row = first_row(p, first + t), rows = first_row(p, first + t + 1) - row;
        tile.ahead = tile.panel + (one_pass ? distance : bytes + t * bytes / tiles);
        Matrix out = out_window(&p->linear, row, panel);
        prefetch_window(out, rows);
        if (on_amx(p))
            amx_multiply_tile(&tile, rows, parts);
        else
            run_tile(&tile, rows, weight->storage, in_pairs(p));
        write_window(out, rows, sums, bias);
        tile.x += rows * words;
    }
}

// One narrow quantised panel times a few rows would be too little work for what a task costs.
static int64_t task_panels(const Product *p) {
    if (!quantized(p)) return 1;
    int64_t enough = ceil_div(TASK_PRODUCTS, max(p->rows * p->linear.weight.inputs * PANEL, 1));
    return min(enough,
               ceil_div(panel_count(&p->linear.weight), MIN_TASKS_PER_THREAD * thread_count()));
}

static int64_t tasks_per_block(const Product *p) {
    return ceil_div(panel_count(&p->linear.weight), p->task_panels);
}

// A task is one block of one product, times one panel or a few.
static void run_task(const void *job_pointer, int64_t index) {
    const Job *job = job_pointer;
    const Product *p = job->products;
    while (p + 1 < job->products + job->count && p[1].first_task <= index) p++;
    int64_t block = (index - p->first_task) / tasks_per_block(p);
    int64_t panel = (index - p->first_task) % tasks_per_block(p) * p->task_panels;
    (quantized(p) ? run_quantized : run_floats)(p, packed_block(job, p, block), block, panel);
}

void multiply(Product *products, int64_t count) {
    static uint64_t jobs;
    int64_t tasks = 0;
    for (Product *p = products; p < products + count; p++) {
        int64_t tile_bytes = most_rows(p) * max(words_per_row(p), 1) * sizeof(Word);
        p->tiles = ceil_div(p->rows, most_rows(p));
        int64_t block_tiles = on_amx(p) ? max(AMX_BLOCK_BYTES / tile_bytes, 1)
                                        : max(BLOCK_BYTES / tile_bytes, MIN_BLOCK_TILES);
        p->blocks = quantized(p) ? p->tiles : ceil_div(p->tiles, block_tiles);
        p->first_task = tasks;
        p->task_panels = max(task_panels(p), 1);
        tasks += p->blocks * tasks_per_block(p);
    }
    parallel_for(tasks, run_task, &(Job){products, count, ++jobs});
}

void linear(const Linear *l, int64_t rows) { multiply(&(Product){.linear = *l, .rows = rows}, 1); }

void joined_linear(const JoinedLinear *j, int64_t rows) {
    Product *products = scratch(SCRATCH_JOB, j->count * sizeof(Product));
    for (int64_t part = 0, first = 0; part < j->count; first += j->weights[part++].outputs) {
        Matrix out = j->out;
        out.data = skip(row_of(&out, 0), first).data;
        Linear product = {j->x, j->weights[part], j->bias ? j->bias + first : NULL, out};
        products[part] = (Product){.linear = product, .rows = rows};
    }
    multiply(products, j->count);
}
