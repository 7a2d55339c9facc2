// LoRA: adds each token's own adapter to a product. `kernels/lora.py` has the idea.
//
// When decoding, an adapter has a token or two, so the time goes to reading it from memory. peft
// saves float32, and rounding that to a 16-bit float would show in the logits. So a weight is a
// 16-bit integer, with a scale for each rank: half the bytes, and within 2^-16 of the largest
// weight of that rank. A pair is read once, from start to end:
//
//   scales  [rank] float32, padded to a line: those of A and of B, multiplied
//   A       [rank / VECTORS, inputs / LANES, VECTORS, LANES]
//   B       [outputs / PANEL, rank, PANEL]
//
// All are padded with zeros. Each sum has a fixed order, whichever tokens share its tile.
#include "elements.h"
#include "pool.h"

#define VECTORS 4  // of sums for each token of a tile
#define PANEL (VECTORS * LANES)
#define TILE (REGISTERS == 32 ? 6 : 3)  // tokens
#define MAX_RUN (8 * TILE)              // tokens of one task
#define LINE_BYTES 64
#define PREFETCH_BYTES 2048

void count_lanes(const CountLanes *c, int64_t rows) {
    (void)rows;
    *c->lanes = LANES;
}

void find_slots(const FindSlots *f, int64_t tokens) {
    int64_t token = 0;
    for (int64_t request = 0; request < f->requests && token < tokens; request++)
        for (int64_t end = min(f->query_start_loc[request + 1], tokens); token < end; token++)
            f->out[token] = f->row_slots[f->rows[request]];
    for (; token < tokens; token++) f->out[token] = 0;
}

static int32_t slot_of(const SortBySlot *s, int64_t row) {
    return s->token_slots[s->picks ? s->picks[row] : row];
}

// A counting sort.
void sort_by_slot(const SortBySlot *s, int64_t rows) {
    int32_t *starts = s->tokens.starts, total = 0;
    memset(starts, 0, (s->tokens.slots + 1) * sizeof *starts);
    for (int64_t row = 0; row < rows; row++) starts[slot_of(s, row)]++;
    starts[0] = 0;
    for (int64_t slot = 1; slot <= s->tokens.slots; slot++) {
        int32_t count = starts[slot];
        starts[slot] = total;  // filling moves it to where the next slot's tokens begin
        total += count;
    }
    for (int64_t row = 0; row < rows; row++) {
        int32_t slot = slot_of(s, row);
        if (slot) s->tokens.order[starts[slot]++] = row;
    }
}

// Some tokens of one adapter, and its pair for one segment.
typedef struct {
    const char *pair;
    const int32_t *tokens;
    int32_t count, rank, first_output, outputs;
} Run;

typedef struct {
    const AddLora *lora;
    const Run *runs;
} Job;

INLINE vec load_weights(const int16_t *from) {
#if defined(__AVX512F__)
    ivec whole = (ivec)_mm512_cvtepi16_epi32(_mm256_loadu_si256((const void *)from));
#elif defined(__AVX2__)
    ivec whole = (ivec)_mm256_cvtepi16_epi32(_mm_loadu_si128((const void *)from));
#else
    int16_t __attribute__((vector_size(2 * LANES))) narrow;
    memcpy(&narrow, from, sizeof narrow);
    ivec whole = __builtin_convertvector(narrow, ivec);
#endif
    return __builtin_convertvector(whole, vec);
}

INLINE void prefetch_ahead(const int16_t *weights) {
    UNROLLED (i, (2 * PANEL + LINE_BYTES - 1) / LINE_BYTES)
        prefetch((const char *)weights + PREFETCH_BYTES + i * LINE_BYTES);
}

// low = scales * (A x). Here x is [inputs / LANES, tokens, LANES], and low is [ranks, TILE].
INLINE void shrink(const float *x, int tokens, const int16_t *a, const float *scales, int64_t ranks,
                   int64_t inputs, float *low) {
    for (int64_t rank = 0; rank < ranks; rank += VECTORS) {
        vec sums[TILE][VECTORS];
        UNROLLED (t, tokens)
            UNROLLED (v, VECTORS) sums[t][v] = splat(0);
        for (int64_t i = 0; i < inputs; i += LANES, a += PANEL) {
            prefetch_ahead(a);
            UNROLLED (v, VECTORS) {
                vec w = load_weights(a + v * LANES);
                UNROLLED (t, tokens)
                    sums[t][v] = mul_add(load_vec(x + i * tokens + t * LANES), w, sums[t][v]);
            }
        }
        UNROLLED (v, VECTORS)
            UNROLLED (t, tokens)
                low[(rank + v) * TILE + t] = sum_lanes(sums[t][v]) * scales[rank + v];
    }
}

// The same for one-hot rows, each of which picks a column of A.
static void pick_column(int32_t id, const int16_t *a, const float *scales, int64_t ranks,
                        int64_t inputs, float *low) {
    a += id / LANES * PANEL + id % LANES;
    for (int64_t r = 0; r < ranks; r++)
        low[r * TILE] = a[r / VECTORS * VECTORS * inputs + r % VECTORS * LANES] * scales[r];
}

INLINE void add_panel(Span out, int64_t width, const vec *sums) {
    UNROLLED (v, VECTORS)
        if (v * LANES < width)
            write_at(out, v * LANES, width, read_at(out, v * LANES, width) + sums[v]);
}

__attribute__((noinline)) static void add_any_panel(Span out, int64_t width, const vec *sums) {
    add_panel(out, width, sums);
}

// out += B low
INLINE void expand(const float *low, int tokens, const int16_t *b, int64_t rank, int64_t outputs,
                   const Span *out) {
    for (int64_t first = 0; first < outputs; first += PANEL) {
        vec sums[TILE][VECTORS];
        UNROLLED (t, tokens) {
            __builtin_prefetch(skip(out[t], first + 2 * PANEL).data, 1);
            __builtin_prefetch(skip(out[t], first + 2 * PANEL + PANEL / 2).data, 1);
            UNROLLED (v, VECTORS) sums[t][v] = splat(0);
        }
        for (int64_t r = 0; r < rank; r++, b += PANEL) {
            prefetch_ahead(b);
            UNROLLED (v, VECTORS) {
                vec w = load_weights(b + v * LANES);
                UNROLLED (t, tokens) sums[t][v] = mul_add(splat(low[r * TILE + t]), w, sums[t][v]);
            }
        }
        UNROLLED (t, tokens) {
            Span panel = skip(out[t], first);
            if (panel.dtype == FLOAT32 && first + PANEL <= outputs) {
                add_panel((Span){panel.data, FLOAT32}, PANEL, sums[t]);
            } else {
                vec spilled[VECTORS];  // a copy, so that the sums themselves stay in registers
                UNROLLED (v, VECTORS) spilled[v] = sums[t][v];
                add_any_panel(panel, min(outputs - first, PANEL), spilled);
            }
        }
    }
}

INLINE void run_tile(const AddLora *l, const Run *run, const int32_t *tokens, int count) {
    int64_t ranks = round_up(run->rank, VECTORS), inputs = round_up(l->inputs, LANES);
    const float *scales = (const float *)run->pair;
    const int16_t *a = (const int16_t *)(run->pair + round_up(ranks * sizeof(float), LINE_BYTES));
    int64_t copied = l->ids ? 0 : inputs;
    float *x = scratch(SCRATCH_TASK, (copied + ranks) * TILE * sizeof(float));
    float *low = x + copied * TILE;
    Span out[TILE];
    UNROLLED (t, count) out[t] = skip(row_of(&l->out, tokens[t]), run->first_output);
    for (int t = 0; t < count; t++) {
        if (l->ids) {
            pick_column(l->ids[tokens[t]], a, scales, ranks, inputs, low + t);
            continue;
        }
        Span row = row_of(&l->x, tokens[t]);
        for (int64_t i = 0, end = l->inputs; i < end; i += LANES)
            store_vec(x + i * count + t * LANES, read_at(row, i, end));
    }
    if (!l->ids) shrink(x, count, a, scales, ranks, inputs, low);
    expand(low, count, a + ranks * inputs, run->rank, run->outputs, out);
}

static void run_task(const void *job_pointer, int64_t index) {
    const Job *job = job_pointer;
    const Run *run = job->runs + index;
    for (int64_t at = 0; at < PREFETCH_BYTES; at += LINE_BYTES) prefetch(run->pair + at);
    for (int64_t done = 0; done < run->count; done += TILE) {
        // Registers cannot be indexed, so each number of tokens gets loops of its own.
        // clang-format off
#define CASE(n) case n: if (n <= TILE) run_tile(job->lora, run, run->tokens + done, n); break;
        switch (min(run->count - done, TILE)) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
        // clang-format on
    }
}

void add_lora(const AddLora *l, int64_t rows) {
    (void)rows;
    const int32_t *starts = l->tokens.starts;
    int64_t slots = l->tokens.slots, total = starts[slots], count = 0;
    if (!total) return;
    int64_t length = min(round_up(ceil_div(total, thread_count()), TILE), MAX_RUN);
    Run *runs = scratch(SCRATCH_JOB, (total / length + slots) * l->segments * sizeof(Run));
    for (int64_t slot = 0; slot < slots; slot++) {
        const char *memory = (const char *)l->memory + slot * l->slot_bytes;
        for (int64_t first = starts[slot]; first < starts[slot + 1]; first += length) {
            for (int64_t segment = 0; segment < l->segments; segment++) {
                const int32_t *entry = (const int32_t *)memory + 2 * (l->first_entry + segment);
                if (!entry[0]) continue;
                runs[count++] = (Run){.pair = memory + (int64_t)entry[1] * LINE_BYTES,
                                      .tokens = l->tokens.order + first,
                                      .count = min(starts[slot + 1] - first, length),
                                      .rank = entry[0],
                                      .first_output = l->bounds[segment],
                                      .outputs = l->bounds[segment + 1] - l->bounds[segment]};
            }
        }
    }
    parallel_for(count, run_task, &(Job){l, runs});
}
