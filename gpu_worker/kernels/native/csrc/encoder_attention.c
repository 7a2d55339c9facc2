// Attention of each text's queries over all of its keys, in float32.
//
// Queries are transposed, a *strip* of them at a time, so that each has a lane to itself. Both
// products and the softmax then need no sum across lanes, and no mask. Keys are taken in chunks,
// with the running softmax of flash attention, so that a long text's scores stay in the L1 cache.
#include <float.h>
#include <math.h>

#include "elements.h"
#include "pool.h"

#define VECTORS 2
#define STRIP (VECTORS * LANES)
#define ROWS (REGISTERS / 4)  // of a product, whose sums take half the registers
#define CHUNK 128
#define TASK_QUERIES 256  // enough to repay a task's copy of the keys and values

typedef vec Strip[VECTORS];

// One head of one text. Keys and values are padded with zeros to multiples of ROWS, both ways.
typedef struct {
    int64_t count, dim, width;
    float *keys, *values;    // [count, width]
    Strip *queries, *mixed;  // [width]
} Head;

// out[r] = out[r] * kept + the sum over k of left[r * across + k * along] * right[k], or with no
// `kept` that sum alone.
INLINE void multiply(const float *left, int64_t across, int64_t along, Strip *right, int64_t depth,
                     const vec *kept, Strip *out) {
    Strip sums[ROWS];
    UNROLLED (r, ROWS)
        UNROLLED (v, VECTORS) sums[r][v] = kept ? out[r][v] * kept[v] : splat(0);
    for (int64_t k = 0; k < depth; k++, left += along) {
        UNROLLED (r, ROWS) {
            vec factor = splat(left[r * across]);
            UNROLLED (v, VECTORS) sums[r][v] = mul_add(factor, right[k][v], sums[r][v]);
        }
    }
    UNROLLED (r, ROWS)
        UNROLLED (v, VECTORS) out[r][v] = sums[r][v];
}

// Turns a chunk's scores into e^(score - top), and says what is `kept` of earlier chunks' sums.
INLINE void exponentiate(Strip *scores, int64_t count, Strip top, Strip total, Strip kept) {
    UNROLLED (v, VECTORS) {
        vec highest = top[v], sum = splat(0);
        for (int64_t key = 0; key < count; key++) highest = vec_max(scores[key][v], highest);
        for (int64_t key = 0; key < count; key++)
            sum += scores[key][v] = vec_exp(scores[key][v] - highest);
        kept[v] = vec_exp(top[v] - highest);
        total[v] = mul_add(total[v], kept[v], sum);
        top[v] = highest;
    }
}

// From `queries` to `mixed`.
static void attend_strip(Head h) {
    Strip scores[CHUNK], top, total, kept;
    UNROLLED (v, VECTORS) top[v] = splat(-FLT_MAX), total[v] = splat(0);
    memset(h.mixed, 0, h.width * sizeof(Strip));
    for (int64_t start = 0; start < h.count; start += CHUNK) {
        int64_t count = min(CHUNK, h.count - start);
        const float *keys = h.keys + start * h.width, *values = h.values + start * h.width;
        for (int64_t key = 0; key < count; key += ROWS)
            multiply(keys + key * h.width, h.width, 1, h.queries, h.dim, NULL, scores + key);
        exponentiate(scores, count, top, total, kept);
        for (int64_t i = 0; i < h.dim; i += ROWS)
            multiply(values + i, 1, h.width, scores, count, kept, h.mixed + i);
    }
    UNROLLED (v, VECTORS) {
        vec factor = 1 / total[v];
        for (int64_t i = 0; i < h.dim; i++) h.mixed[i][v] *= factor;
    }
}

INLINE Span head_of(const Matrix *matrix, int64_t row, int64_t head, int64_t dim) {
    return skip(row_of(matrix, row), head * dim);
}

static void copy_head(const Matrix *from, int64_t first, int64_t head, Head h, float *to) {
    for (int64_t row = 0; row < h.count; row++, to += h.width) {
        Span span = head_of(from, first + row, head, h.dim);
        for (int64_t i = 0; i < h.width; i += LANES) store_vec(to + i, read_at(span, i, h.dim));
    }
    memset(to, 0, (round_up(h.count, ROWS) - h.count) * h.width * sizeof(float));
}

static Head load_head(const EncoderAttention *a, int64_t text, int64_t head) {
    int64_t first = a->key_starts[text], dim = a->keys.columns / a->heads;
    Head h = {.count = a->key_starts[text + 1] - first, .dim = dim, .width = round_up(dim, LANES)};
    h.width = round_up(h.width, ROWS);
    int64_t floats = round_up(h.count, ROWS) * h.width;
    h.queries = scratch(SCRATCH_OPERANDS, 2 * (h.width * sizeof(Strip) + floats * sizeof(float)));
    h.mixed = h.queries + h.width;
    h.keys = (float *)(h.mixed + h.width), h.values = h.keys + floats;
    copy_head(&a->keys, first, head, h, h.keys);
    copy_head(&a->values, first, head, h, h.values);
    return h;
}

// The queries from `row` to `end`, of which there are at most STRIP.
static void attend_rows(const EncoderAttention *a, int64_t head, Head h, int64_t row, int64_t end) {
    float scale = 1 / sqrtf(h.dim);
    UNROLLED (v, VECTORS) {
        for (int64_t i = 0, first = row + v * LANES; i < h.dim; i += LANES) {
            vec square[LANES];
            UNROLLED (lane, LANES) {
                Span query = head_of(&a->queries, min(first + lane, end - 1), head, h.dim);
                square[lane] = read_at(query, i, h.dim) * scale;
            }
            transpose(square);
            UNROLLED (lane, LANES) h.queries[i + lane][v] = square[lane];
        }
    }
    attend_strip(h);
    UNROLLED (v, VECTORS) {
        for (int64_t i = 0, first = row + v * LANES; i < h.dim; i += LANES) {
            vec square[LANES];
            UNROLLED (lane, LANES) square[lane] = h.mixed[i + lane][v];
            transpose(square);
            for (int64_t lane = 0; lane < min(LANES, end - first); lane++)
                write_at(head_of(&a->out, first + lane, head, h.dim), i, h.dim, square[lane]);
        }
    }
}

typedef struct {
    int64_t text, first, end;
} Queries;

typedef struct {
    const EncoderAttention *attention;
    const Queries *runs;
} Job;

// A task is one head of a run of one text's queries.
static void run_task(const void *job_pointer, int64_t index) {
    const Job *job = job_pointer;
    const EncoderAttention *a = job->attention;
    Queries run = job->runs[index / a->heads];
    int64_t head = index % a->heads;
    Head h = load_head(a, run.text, head);
    for (int64_t row = run.first; row < run.end; row += STRIP)
        attend_rows(a, head, h, row, min(row + STRIP, run.end));
}

void encoder_attention(const EncoderAttention *a, int64_t rows) {
    Queries *runs = scratch(SCRATCH_JOB, rows * sizeof(Queries));
    int64_t count = 0;
    for (int64_t text = 0; a->query_starts[text] < rows; text++) {
        int64_t end = a->query_starts[text + 1];
        for (int64_t first = a->query_starts[text]; first < end; first += TASK_QUERIES)
            runs[count++] = (Queries){text, first, min(first + TASK_QUERIES, end)};
    }
    parallel_for(count * a->heads, run_task, &(Job){a, runs});
}
