// MoE routing: each token's top-k experts. `kernels/moe.py` describes the settings.
#include <math.h>

#include "elements.h"
#include "pool.h"

// The first of the largest keys that are not yet taken. NaN wins, so there always is one.
static int32_t take_best(const float *keys, bool *taken, int64_t count) {
    int32_t best = -1;
    for (int32_t i = 0; i < count; i++)
        if (!taken[i] && (best < 0 || keys[i] > keys[best] || isnan(keys[i]))) best = i;
    taken[best] = true;
    return best;
}

static void score(const Route *r, const float *logits, float *scores) {
    int64_t count = r->logits.columns;
    float top = -INFINITY, total = 0;
    for (int64_t i = 0; i < count; i++) top = logits[i] > top ? logits[i] : top;
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = read_at(floats(logits), i, count);
        write_at(floats(scores), i, count, r->sigmoid ? 1 / (1 + vec_exp(-x)) : vec_exp(x - top));
    }
    if (r->sigmoid) return;
    for (int64_t i = 0; i < count; i++) total += scores[i];
    for (int64_t i = 0; i < count; i++) scores[i] /= total;
}

static float sum_of_best_two(const float *keys, int64_t count) {
    float first = -INFINITY, second = -INFINITY;
    for (int64_t i = 0; i < count; i++) {
        if (keys[i] > first)
            second = first, first = keys[i];
        else if (keys[i] > second)
            second = keys[i];
    }
    return first + second;
}

// Marks as taken the experts of all but the best groups.
static void close_groups(const Route *r, const float *keys, bool *taken) {
    int64_t size = r->logits.columns / r->groups;
    float sums[r->groups];
    bool open[r->groups];
    for (int64_t g = 0; g < r->groups; g++)
        sums[g] = sum_of_best_two(keys + g * size, size), open[g] = false;
    for (int64_t k = 0; k < r->top_groups; k++) take_best(sums, open, r->groups);
    for (int64_t g = 0; g < r->groups; g++) memset(taken + g * size, !open[g], size * sizeof(bool));
}

static void route_row(const void *job, int64_t row) {
    const Route *r = job;
    int64_t count = r->logits.columns;
    float *keys = scratch(SCRATCH_TASK, count * (2 * sizeof(float) + sizeof(bool)));
    float *scores = keys + count;
    bool *taken = memset(scores + count, 0, count * sizeof(bool));
    for (int64_t i = 0; i < count; i += LANES)
        write_at(floats(keys), i, count, read_at(row_of(&r->logits, row), i, count));
    score(r, keys, scores);
    // Alone, logits rank as their scores do, and do not round to ties.
    bool grouped = r->top_groups < r->groups;
    if (r->choice_bias || grouped)
        for (int64_t i = 0; i < count; i++)
            keys[i] = scores[i] + (r->choice_bias ? r->choice_bias[i] : 0);
    if (grouped) close_groups(r, keys, taken);

    int32_t *ids = r->ids + row * r->top_k;
    float *weights = r->weights + row * r->top_k, total = 0;
    for (int64_t k = 0; k < r->top_k; k++) total += scores[ids[k] = take_best(keys, taken, count)];
    for (int64_t k = 0; k < r->top_k; k++) {
        float weight = scores[ids[k]] / (r->renormalize ? total + 1e-20f : 1) * (float)r->scale;
        weights[k] = r->expert_scales ? weight * r->expert_scales[ids[k]] : weight;
    }
}

void route(const Route *r, int64_t rows) {
    parallel_rows(rows, r->logits.columns * r->top_k, route_row, r);
}
