// The layout of packed weights, and products over them.
//
// A weight of [outputs, inputs] is cut into *panels* of PANEL outputs. A panel holds all its
// outputs' weights for input 0, then for input 1, and so on, so a product reads it once from start
// to end, and each output has a lane of its own. In bfloat16 two inputs share a lane, as a pair.
// Outputs are padded with zeros to whole panels, and inputs to a multiple of INPUT_MULTIPLE.
// `quantized.h` describes the panels of quantised weights.
#pragma once

#include "elements.h"

// A tile's sums, TILE_ROWS by PANEL_VECTORS, take three quarters of the registers.
#if LANES == 4 && REGISTERS == 32
#define PANEL_VECTORS 4
#else
#define PANEL_VECTORS 2
#endif
#define TILE_ROWS (REGISTERS * 3 / 4 / PANEL_VECTORS)
#define PANEL (PANEL_VECTORS * LANES)
#define INPUT_MULTIPLE 32

INLINE bool is_quantized(const PackedWeight *w) { return w->form.element != UNQUANTIZED; }
INLINE int64_t padded_inputs(const PackedWeight *w) { return round_up(w->inputs, INPUT_MULTIPLE); }
INLINE int64_t panel_count(const PackedWeight *w) { return ceil_div(w->outputs, PANEL); }
INLINE int64_t panel_bytes(const PackedWeight *w) {
    return padded_inputs(w) * PANEL * element_size(w->storage);
}

#define LINE 16  // words in a cache line

// A few rows and one panel, as the innermost loop takes them.
typedef struct {
    const Word *x;  // [lines, rows, LINE]: every row is at a fixed distance from one pointer
    int64_t lines;
    const char *panel;
    const char *ahead;  // what to prefetch; it moves on by `ahead_step` for every two inputs
    int64_t ahead_step;
    float *sums;  // [rows, PANEL]
} Tile;

typedef struct {
    Linear linear;
    int64_t rows;
    const int32_t *x_rows;  // which row of x each row of the product takes; NULL for the same

    int64_t tiles, blocks, task_panels, first_task;  // filled in by `multiply`
} Product;

// Computes all the products in one parallel loop.
void multiply(Product *products, int64_t count);
