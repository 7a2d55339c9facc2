// A mixture of experts (MoE): runs every expert on the tokens that chose it.
#include "activations.h"
#include "matmul.h"
#include "pool.h"

#define SLAB_TOKENS 1024  // taken at a time, which bounds the scratch memory

// A *choice* is one token's pick of one expert. Sorted by expert, the choices are the rows of
// the matrices in between, and each expert's run of rows is an ordinary product.
typedef struct {
    Experts experts;  // of this slab's tokens
    int32_t *starts;  // [experts + 1]: each one's first row
    int32_t *tokens;  // by row
    int32_t *rows;    // by choice; -1 where the expert is on another rank
    Product *products;
    Matrix gate_up, activated, results;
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
static void multiply_by_expert(const Slab *s, const PackedWeight *weights, const float *biases,
                               Matrix x, const int32_t *tokens, Matrix out) {
    int64_t count = 0;
    for (int64_t expert = 0; expert < s->experts.count; expert++) {
        int64_t first = s->starts[expert], rows = s->starts[expert + 1] - first;
        if (!rows) continue;
        const float *bias = biases ? biases + expert * out.columns : NULL;
        Linear product = {tokens ? x : from_row(x, first), weights[expert], bias,
                          from_row(out, first)};
        s->products[count++] =
            (Product){.linear = product, .rows = rows, .x_rows = tokens ? tokens + first : NULL};
    }
    multiply(s->products, count);
}

static void activate_row(const void *job, int64_t row) {
    const Slab *s = job;
    const Experts *e = &s->experts;
    int64_t width = s->activated.columns;
    Span gates = row_of(&s->gate_up, row), ups = skip(gates, width);
    vec limit = splat(e->limit), alpha = splat(e->alpha);
    for (int64_t i = 0; i < width; i += LANES) {
        vec gate = read_at(gates, i, width), up = read_at(ups, i, width);
        if (e->limit) {
            gate = vec_min(limit, gate);  // in this order a NaN is kept
            gate = gate / (1 + vec_exp(-alpha * gate));
            up = vec_min(limit, vec_max(-limit, up)) + 1;
        } else {
            gate = activate(gate, e->activation);
        }
        write_at(row_of(&s->activated, row), i, width, gate * up);
    }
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
    s.gate_up = (Matrix){data + choices * hidden, dtype, 2 * width, 2 * width};
    s.activated = (Matrix){data + choices * (hidden + 2 * width), dtype, width, width};

    sort_choices(&s, choices);
    multiply_by_expert(&s, e->gate_up, e->gate_up_bias, e->x, s.tokens, s.gate_up);
    parallel_rows(s.starts[e->count], 2 * width, activate_row, &s);
    multiply_by_expert(&s, e->down, e->down_bias, s.activated, NULL, s.results);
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
