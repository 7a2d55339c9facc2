// Rearranges a weight matrix into the panels that `matmul.h` describes, once, as it is loaded.
#include "matmul.h"
#include "pool.h"
#include "quantized.h"

int64_t packed_bytes(const PackedWeight *weight) {
    int64_t bytes = is_quantized(weight) ? quantized_panel_bytes(weight) : panel_bytes(weight);
    return panel_count(weight) * bytes;
}

static void check_row(const void *job, int64_t row) {
    const CheckStorage *c = job;
    Span weights = row_of(&c->weight, row);
    ivec not_bfloat16 = {0}, not_float16 = {0};
    for (int64_t i = 0, end = c->weight.columns; i < end; i += LANES) {
        vec x = read_at(weights, i, end);
        not_bfloat16 |= ((uvec)x & 0xFFFF) != 0;
        not_float16 |= from_float16(to_float16(x)) != x;
    }
    int32_t inexact = any(not_bfloat16) << BFLOAT16 | any(not_float16) << FLOAT16;
    if (inexact & ~__atomic_load_n(c->inexact, __ATOMIC_RELAXED))
        __atomic_fetch_or(c->inexact, inexact, __ATOMIC_RELAXED);
}

void check_storage(const CheckStorage *c, int64_t rows) {
    parallel_rows(rows, c->weight.columns, check_row, c);
}

// Transposes [PANEL, INPUT_MULTIPLE] elements, moving `unit` bytes at a time.
INLINE void transpose_piece(char *to, const char *from, int64_t row_bytes, int64_t unit) {
    for (int64_t i = 0; i < row_bytes / unit; i++)
        for (int64_t output = 0; output < PANEL; output++)
            memcpy(to + (i * PANEL + output) * unit, from + output * row_bytes + i * unit, unit);
}

static void pack_panel(const void *job, int64_t panel) {
    const Pack *p = job;
    const PackedWeight *packed = &p->packed;
    int64_t row_bytes = INPUT_MULTIPLE * element_size(packed->storage);
    char *to = (char *)packed->panels + panel * panel_bytes(packed);
    for (int64_t first = 0; first < packed->inputs; first += INPUT_MULTIPLE) {
        char piece[PANEL * INPUT_MULTIPLE * sizeof(float)];
        for (int64_t output = 0; output < PANEL; output++) {
            int64_t row = panel * PANEL + output, end = row < packed->outputs ? packed->inputs : 0;
            Span from = row_of(&p->weight, min(row, packed->outputs - 1));
            Span narrow = {piece + output * row_bytes, packed->storage};
            for (int64_t i = 0; i < INPUT_MULTIPLE; i += LANES)
                write_at(narrow, i, INPUT_MULTIPLE, read_at(from, first + i, end));
        }
        if (packed->storage == FLOAT16)
            transpose_piece(to, piece, row_bytes, 2);
        else
            transpose_piece(to, piece, row_bytes, 4);  // a float32 or a pair
        to += PANEL * row_bytes;
    }
}

void pack(const Pack *p, int64_t rows) { parallel_for(ceil_div(rows, PANEL), pack_panel, p); }
