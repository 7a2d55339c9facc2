// Packs a quantised matrix into the layout of `quantized.h`, once, as it is loaded.
#include "pool.h"
#include "quantized.h"

// One of a matrix's arrays, from the first output of a panel on.
typedef struct {
    const char *data;
    int64_t size, columns;  // bytes in an element, and elements in a row
    int64_t outputs;        // the rest of the panel is padding
} Source;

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
    int64_t first = panel * PANEL, outputs = min(PANEL, w->outputs - first), run = run_length(w);
    int64_t groups = ceil_div(w->inputs, form->group), supers = ceil_div(w->inputs, SUPER_BLOCK);
    int64_t size = element_size(form->scale_dtype);
#define SOURCE(name, size, columns)                                                                \
    (Source) { (const char *)p->name + first *(columns) * (size), size, columns, outputs }
    char *to = quantized_panel(w, panel);
    for (int64_t column = 0, group = 0; column < w->inputs; column += run) {
        if (form->super_blocks && column % SUPER_BLOCK == 0) {
            to = put_outputs(to, SOURCE(super_scales, 2, supers), column / SUPER_BLOCK);
            if (form->offsets)
                to = put_outputs(to, SOURCE(super_offsets, 2, supers), column / SUPER_BLOCK);
        }
        if (column == group * form->group) {
            to = put_outputs(to, SOURCE(scales, size, groups), group);
            if (form->zeros) {
                to = put_outputs(to, SOURCE(zeros, 1, groups), group);
                for (char *zero = to - PANEL; zero < to; zero++) *zero ^= (char)128;
            }
            if (form->offsets) to = put_outputs(to, SOURCE(offsets, size, groups), group);
            group++;
        }
        to = put_run(to, SOURCE(codes, 1, w->inputs), column, w->form.element, run);
    }
}

void pack_quantized(const PackQuantized *p, int64_t rows) {
    parallel_for(ceil_div(rows, PANEL), pack_panel, p);
}
