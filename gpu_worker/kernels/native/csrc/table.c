// Looks rows up in a packed weight, so that an embedding and its tied head are one copy.
#include "pool.h"
#include "quantized.h"

static void read_floats(const PackedWeight *w, int64_t id, Span out) {
    int64_t size = element_size(w->storage);
    int64_t unit = w->storage == BFLOAT16 ? 2 * size : size;  // the bytes of one lane
    const char *lane = (const char *)w->panels + id / PANEL * panel_bytes(w) + id % PANEL * unit;
    for (int64_t i = 0; i < w->inputs; i += LANES) {
        char gathered[sizeof(vec)];
        for (int64_t at = 0; at < LANES * size; at += unit, lane += PANEL * unit)
            memcpy(gathered + at, lane, unit);
        write_at(out, i, w->inputs, read_at((Span){gathered, w->storage}, 0, LANES));
    }
}

// One output's unpacked codes in a run.
static void read_codes(const char *codes, int64_t element, int run, int output, float *to) {
    int v = output / LANES, lane = output % LANES;
    if (element == FP8) {
        for (int column = 0; column < run; column++) to[column] = widen_fp8(codes, column, v)[lane];
        return;
    }
    for (int quad = 0; quad < run / 4; quad++) {
        uint32_t bytes = unpack_quad(codes, element, run, quad, v)[lane];
        for (int i = 0; i < 4; i++) to[4 * quad + i] = bytes >> 8 * i & 0xFF;
    }
}

static void read_quantized(const PackedWeight *w, int64_t id, Span out) {
    const Form *form = &w->form;
    Reader reader = open_panel(quantized_panel(w, id / PANEL));
    int run = run_length(w), output = id % PANEL, v = output / LANES, lane = output % LANES;
    for (int64_t column = 0; column < w->inputs; column += run) {
        float codes[MAX_RUN];
        read_codes(next_run(&reader, form, form->element, run), form->element, run, output, codes);
        float zero = zero_points(&reader, form, form->element, v)[lane];
        for (int64_t i = 0; i < run && column + i < w->inputs; i += LANES) {
            vec values = (load_vec(codes + i) - zero) * code_unit(form->element);
            vec weights = values * reader.scales[v][lane] + reader.offsets[v][lane];
            write_at(out, column + i, w->inputs, w->scales ? weights * w->scales[id] : weights);
        }
    }
}

static void look_up_row(const void *job, int64_t row) {
    const LookUp *l = job;
    const PackedWeight *w = &l->table;
    int64_t id = l->ids[row] - l->first;
    Span out = row_of(&l->out, row);
    if (id < 0 || id >= w->outputs)
        memset(out.data, 0, w->inputs * element_size(out.dtype));
    else
        (is_quantized(w) ? read_quantized : read_floats)(w, id, out);
}

void look_up(const LookUp *l, int64_t rows) {
    parallel_rows(rows, l->table.inputs * PANEL, look_up_row, l);
}
