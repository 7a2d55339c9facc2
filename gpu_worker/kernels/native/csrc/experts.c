// A mixture of experts: choose each token's experts, then run every expert on its own tokens.
#include <math.h>

#include "matmul.h"
#include "pool.h"

#define SLAB_TOKENS 1024  // taken at a time, which bounds the scratch memory

static void route_row(const void *job, int64_t row) {
    const Route *r = job;
    int64_t count = r->scores.columns;
    float *scores = scratch(SCRATCH_TASK, count * (sizeof(float) + sizeof(bool)));
    bool *taken = memset(scores + count, 0, count * sizeof(bool));
    for (int64_t i = 0; i < count; i += LANES)
        write_at(floats(scores), i, count, read_at(row_of(&r->scores, row), i, count));

    int32_t *ids = r->ids + row * r->top_k;
    for (int64_t k = 0; k < r->top_k; k++) {
        int32_t best = -1;
        for (int32_t i = 0; i < count; i++)
            if (!taken[i] && (best < 0 || scores[i] > scores[best] || isnan(scores[i]))) best = i;
        taken[ids[k] = best] = true;
    }
    float top = scores[ids[0]], total = 0;
    for (int64_t i = 0; i < count; i++)
        if (taken[i] || !r->renormalize) total += scores[i] = expf(scores[i] - top);
    for (int64_t k = 0; k < r->top_k; k++) r->weights[row * r->top_k + k] = scores[ids[k]] / total;
}

void route(const Route *r, int64_t rows) {
    parallel_rows(rows, r->scores.columns * r->top_k, route_row, r);
}

// A *choice* is one token's pick of one expert. Sorted by expert, the choices are the rows of
// the matrices in between, and each expert's run of rows is an ordinary product.
typedef struct {
    Experts experts;  // of this slab's tokens
    int32_t *starts;  // [experts + 1]: each one's first row
    int32_t *tokens;  // by row
    int32_t *rows;    // by choice; -1 where the expert is on another rank
    Product *products;
    Matrix results;
} Slab;

// A counting sort.
static void sort_choices(const Slab *s, int64_t choices) {
    const Experts *e = &s->experts;
    memset(s->starts, 0, (e->count + 1) * sizeof(int32_t));
    for (int64_t choice = 0; choice < choices; choice++) {
        int64_t expert = e->ids[choice] - e->first;
        s->rows[choice] = expert >= 0 && expert < e->count ? s->starts[expert + 1]++ : -1;
    }
    for (int64_t expert = 0; expert < e->count; expert++)
        s->starts[expert + 1] += s->starts[expert];
    for (int64_t choice = 0; choice < choices; choice++) {
        if (s->rows[choice] < 0) continue;
        s->rows[choice] += s->starts[e->ids[choice] - e->first];
        s->tokens[s->rows[choice]] = choice / e->top_k;
    }
}

static Matrix from_row(Matrix matrix, int64_t row) {
    matrix.data = row_of(&matrix, row).data;
    return matrix;
}

// With `tokens`, x has a row for each token. Without, it is sorted as `out` is.
static void multiply_by_expert(const Slab *s, const PackedWeight *weights, Matrix x,
                               const int32_t *tokens, Matrix out) {
    int64_t count = 0;
    for (int64_t expert = 0; expert < s->experts.count; expert++) {
        int64_t first = s->starts[expert], rows = s->starts[expert + 1] - first;
        if (!rows) continue;
        Linear product = {tokens ? x : from_row(x, first), weights[expert], NULL,
                          from_row(out, first)};
        s->products[count++] =
            (Product){.linear = product, .rows = rows, .x_rows = tokens ? tokens + first : NULL};
    }
    multiply(s->products, count);
}

static void combine_token(const void *job, int64_t token) {
    const Slab *s = job;
    const Experts *e = &s->experts;
    for (int64_t i = 0, end = e->out.columns; i < end; i += LANES) {
        vec sum = splat(0);
        for (int64_t choice = token * e->top_k; choice < (token + 1) * e->top_k; choice++) {
            if (s->rows[choice] < 0) continue;
            vec result = read_at(row_of(&s->results, s->rows[choice]), i, end);
            sum = mul_add(splat(e->weights[choice]), result, sum);
        }
        write_at(row_of(&e->out, token), i, end, sum);
    }
}

static void run_slab(const Experts *e, int64_t tokens) {
    int64_t choices = tokens * e->top_k, hidden = e->x.columns, dtype = e->x.dtype;
    int64_t width = e->count ? e->down[0].inputs : 0;
    Slab s = {.experts = *e};
    s.products = scratch(SCRATCH_JOB, e->count * sizeof(Product) +
                                          (e->count + 1 + 2 * choices) * sizeof(int32_t));
    s.starts = (int32_t *)(s.products + e->count);
    s.tokens = s.starts + e->count + 1;
    s.rows = s.tokens + choices;
    float *data = scratch(SCRATCH_JOB_DATA, choices * (hidden + 3 * width) * sizeof(float));
    s.results = (Matrix){data, FLOAT32, hidden, hidden};
    Matrix gate_up = {data + choices * hidden, dtype, 2 * width, 2 * width};
    Matrix activated = {data + choices * (hidden + 2 * width), dtype, width, width};

    sort_choices(&s, choices);
    multiply_by_expert(&s, e->gate_up, e->x, s.tokens, gate_up);
    silu_and_mul(&(SiluAndMul){gate_up, activated}, s.starts[e->count]);
    multiply_by_expert(&s, e->down, activated, NULL, s.results);
    parallel_rows(tokens, hidden * e->top_k, combine_token, &s);
}

void experts(const Experts *e, int64_t rows) {
    for (int64_t first = 0; first < rows; first += SLAB_TOKENS) {
        Experts slab = *e;
        slab.x = from_row(e->x, first);
        slab.out = from_row(e->out, first);
        slab.ids += first * e->top_k;
        slab.weights += first * e->top_k;
        run_slab(&slab, min(SLAB_TOKENS, rows - first));
    }
}
