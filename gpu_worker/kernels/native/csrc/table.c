// Looks rows up in a packed weight, so that an embedding and its tied head are one copy.
#include "matmul.h"
#include "pool.h"

static void look_up_row(const void *job, int64_t row) {
    const LookUp *l = job;
    const PackedWeight *w = &l->table;
    int64_t id = l->ids[row] - l->first, size = element_size(w->storage);
    Span out = row_of(&l->out, row);
    if (id < 0 || id >= w->outputs) {
        memset(out.data, 0, w->inputs * element_size(out.dtype));
        return;
    }
    int64_t unit = w->storage == BFLOAT16 ? 2 * size : size;  // the bytes of one lane
    const char *lane = (const char *)w->panels + id / PANEL * panel_bytes(w) + id % PANEL * unit;
    for (int64_t i = 0; i < w->inputs; i += LANES) {
        char gathered[sizeof(vec)];
        for (int64_t at = 0; at < LANES * size; at += unit, lane += PANEL * unit)
            memcpy(gathered + at, lane, unit);
        write_at(out, i, w->inputs, read_at((Span){gathered, w->storage}, 0, LANES));
    }
}

void look_up(const LookUp *l, int64_t rows) {
    parallel_rows(rows, l->table.inputs * PANEL, look_up_row, l);
}
