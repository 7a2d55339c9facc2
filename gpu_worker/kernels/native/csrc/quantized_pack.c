// Packs a quantised matrix into the layout of `quantized.h`, once, as it is loaded.
#include "pool.h"
#include "quantized.h"

// The rows of one of a matrix's arrays that go into a panel.
typedef struct {
    const char *data;
    int64_t size, columns;  // bytes in an element, and elements in a row
    int64_t outputs;        // the rest of the panel is padding
} Source;

INLINE Source rows_of(const PackedWeight *w, int64_t panel, const char *array, int64_t size,
                      int64_t columns) {
    if (array) array += panel * PANEL * columns * size;
    return (Source){array, size, columns, min(PANEL, w->outputs - panel * PANEL)};
}

// Writes one element for each output, and gives where they end.
static char *put_outputs(char *to, Source from, int64_t column) {
    memset(to, 0, PANEL * from.size);
    for (int64_t output = 0; output < from.outputs; output++) {
        const char *first = from.data + (output * from.columns + column) * from.size;
        for (int64_t i = 0; i < from.size; i++) to[output * from.size + i] = first[i];
    }
    return to + PANEL * from.size;
}

// The inverse of `unpack_quad` and `widen_fp8`.
INLINE void put_codes(char *to, Source from, int64_t column, int bits, int run, bool fp8) {
    const int words = run * bits / 32;
    for (int64_t output = 0; output < PANEL; output++) {
        uint32_t quads[MAX_RUN / 4] = {0};
        if (output < from.outputs) {
            const char *codes = from.data + output * from.columns + column;
            if (column + run <= from.columns)
                memcpy(quads, codes, run);
            else
                memcpy(quads, codes, from.columns - column);
        }
        if (fp8) {
            UNROLLED (pair, run / 2)
                memcpy(to + (pair * PANEL + output) * 2, (char *)quads + 2 * pair, 2);
            continue;
        }
        UNROLLED (word, words) {
            uint32_t stored = 0;
            UNROLLED (quad, run / 4) {
                Piece piece = piece_of(bits, run, quad, word);
                stored |= (quads[quad] >> piece.in_code & piece.mask) << piece.in_byte;
            }
            memcpy(to + (word * PANEL + output) * sizeof stored, &stored, sizeof stored);
        }
    }
}

static char *put_run(char *to, Source codes, int64_t column, int64_t element, int run) {
    // clang-format off
#define CASE(b, n) if (code_bits(element) == b && run == n) put_codes(to, codes, column, b, n, false);
    if (element == FP8) put_codes(to, codes, column, 8, 16, true);
    else { CASE(4, 16) CASE(4, 32) CASE(5, 32) CASE(6, 16) CASE(8, 16) CASE(8, 32) }
    // clang-format on
    return to + run_bytes(element, run);
}

static void pack_panel(const void *job, int64_t panel) {
    const PackQuantized *p = job;
    const PackedWeight *w = &p->packed;
    const Form *form = &w->form;
    int64_t groups = ceil_div(w->inputs, form->group), supers = ceil_div(w->inputs, SUPER_BLOCK);
    int64_t size = element_size(form->scale_dtype), run = run_length(w);
    Source codes = rows_of(w, panel, p->codes, 1, w->inputs);
    Source scales = rows_of(w, panel, p->scales, size, groups);
    Source zeros = rows_of(w, panel, p->zeros, 1, groups);
    Source offsets = rows_of(w, panel, p->offsets, size, groups);
    Source super_scales = rows_of(w, panel, p->super_scales, 2, supers);
    Source super_offsets = rows_of(w, panel, p->super_offsets, 2, supers);
    char *to = quantized_panel(w, panel);
    for (int64_t column = 0, group = 0; column < w->inputs; column += run) {
        if (form->super_blocks && column % SUPER_BLOCK == 0) {
            to = put_outputs(to, super_scales, column / SUPER_BLOCK);
            if (form->offsets) to = put_outputs(to, super_offsets, column / SUPER_BLOCK);
        }
        if (column == group * form->group) {
            to = put_outputs(to, scales, group);
            if (form->zeros) {
                to = put_outputs(to, zeros, group);
                for (char *zero = to - PANEL; zero < to; zero++) *zero ^= (char)128;
            }
            if (form->offsets) to = put_outputs(to, offsets, group);
            group++;
        }
        to = put_run(to, codes, column, w->form.element, run);
    }
}

void pack_quantized(const PackQuantized *p, int64_t rows) {
    parallel_for(ceil_div(rows, PANEL), pack_panel, p);
}
