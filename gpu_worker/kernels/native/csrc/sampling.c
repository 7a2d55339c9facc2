// Draws a token by the Gumbel-max trick, with the noise that `kernels/noise.py` defines.
//
// Nothing is sorted. Top-k, top-p and min-p each come down to a lowest logit to keep, and the
// first two find it by bisection.
#include "sampling.h"

#include <float.h>
#include <math.h>

#include "elements.h"
#include "pool.h"

#define MIN_TEMPERATURE 1e-30f  // between these two its inverse is an ordinary float
#define MAX_TEMPERATURE 1e30f

// The first NaN, or else the first of the highest logits.
static int32_t argmax(const float *logits, int64_t count) {
    int32_t best = 0;
    vec top = splat(logits[0]);
    for (int64_t i = 0; i < count; i += LANES) {
        if (!any(~(logits_at(logits, i, count) <= top))) continue;
        for (int64_t token = i; token < min(i + LANES, count); token++) {
            if (isnan(logits[token])) return token;
            if (logits[token] > logits[best]) best = token;
        }
        top = splat(logits[best]);
    }
    return best;
}

// Maps floats to integers in the same order, and back again.
static int32_t flip_negative(int32_t bits) { return bits < 0 ? INT32_MIN - bits : bits; }

static int64_t rank_of(float x) {
    int32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return flip_negative(bits);
}

static float with_rank(int64_t rank) {
    int32_t bits = flip_negative(rank);
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

// The total weight of the logits that reach `cutoff`. Without weights, their number.
static double weight_from(float cutoff, const float *logits, const float *weights, int64_t count) {
    const int64_t run = 32 * LANES;  // short enough that a float32 sum loses nothing that matters
    double total = 0;
    for (int64_t first = 0; first < count; first += run) {
        vec sum = splat(0);
        for (int64_t i = first; i < min(first + run, count); i += LANES) {
            vec weight = weights ? read_at(floats(weights), i, count) : splat(1);
            sum += blend(logits_at(logits, i, count) >= cutoff, weight, splat(0));
        }
        total += sum_lanes(sum);
    }
    return total;
}

// The highest cutoff, up to `top`, that keeps at least the `wanted` weight.
static float bisect(const float *logits, const float *weights, int64_t count, float top,
                    double wanted) {
    int64_t low = rank_of(-FLT_MAX), high = rank_of(top);
    while (low < high) {
        int64_t middle = high - (high - low) / 2;
        double kept = weight_from(with_rank(middle), logits, weights, count);
        if (kept == wanted && !weights) return with_rank(middle);  // a higher one keeps the same
        if (kept >= wanted)
            low = middle;
        else
            high = middle - 1;
    }
    return with_rank(low);
}

// Tokens too unlikely to make up 1 - top_p between them cannot be kept. That is usually nearly
// all of them, so they are counted in the total and left out of the bisection.
static float top_p_cutoff(const float *logits, int64_t count, float top, float lowest, Draw draw) {
    float *candidates = scratch(SCRATCH_TASK, 2 * count * sizeof(float));
    float *probs = candidates + count;
    float negligible = (1 - draw.top_p) / count, inverse = 1 / draw.temperature;
    int64_t found = 0;
    double total = 0;
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = logits_at(logits, i, count);
        vec weights = blend(x >= lowest, vec_exp((x - top) * inverse), splat(0));
        total += sum_lanes(weights);
        if (!any(weights >= negligible)) continue;
        for (int lane = 0; lane < LANES; lane++)
            if (weights[lane] >= negligible)
                candidates[found] = x[lane], probs[found++] = weights[lane];
    }
    return bisect(candidates, probs, found, top, draw.top_p * total);
}

static float cutoff(const float *logits, int64_t count, float top, Draw draw) {
    float lowest = -INFINITY;
    if (draw.top_k > 0 && draw.top_k < count) lowest = bisect(logits, NULL, count, top, draw.top_k);
    if (draw.top_p < 1) lowest = fmaxf(lowest, top_p_cutoff(logits, count, top, lowest, draw));
    if (draw.min_p > 0) {
        double exact = top + draw.temperature * log(draw.min_p);
        lowest = fmaxf(lowest, (float)exact < exact ? nextafterf(exact, INFINITY) : exact);
    }
    return lowest;
}

static uint64_t mix_64(uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
}

INLINE uvec mix_32(uvec x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
}

static uint64_t row_key(Draw draw) {
    const uint64_t golden = 0x9E3779B97F4A7C15;
    uint64_t counter = (uint64_t)draw.choice << 32 | (uint64_t)(int64_t)draw.position;
    return mix_64(mix_64((uint64_t)draw.seed + golden) + counter * golden);
}

INLINE vec uniforms(uint64_t key, int32_t first_token) {
    uvec bits =
        mix_32(mix_32((uvec)lane_indices(first_token) ^ (uint32_t)key) + (uint32_t)(key >> 32));
    vec uniform = (__builtin_convertvector((ivec)(bits & 0x7FFFFFFF), vec) + 0.5f) * 0x1p-31f;
    return vec_min(uniform, splat(1 - 0x1p-24f));
}

static float gumbel(float uniform) { return -logf(-log1pf(-uniform)); }

// Noise is at most -log(uniform), so a token can beat the best score so far only if its uniform
// is below e^(its scaled logit - that score). Few pass this test, and only they need logarithms.
static int32_t gumbel_max(const float *logits, int64_t count, int32_t likeliest, Draw draw) {
    const float slack = 1e-3f;  // for the test's own rounding
    float top = logits[likeliest], inverse = 1 / draw.temperature;
    float lowest = cutoff(logits, count, top, draw);
    uint64_t key = row_key(draw);
    int32_t best = likeliest;
    double best_score = gumbel(uniforms(key, best)[0]);
    for (int64_t i = 0; i < count; i += LANES) {
        vec x = logits_at(logits, i, count);
        if (!any(x >= lowest)) continue;
        vec uniform = uniforms(key, i);
        ivec hopeful =
            (x >= lowest) & (uniform < vec_exp((x - top) * inverse - (float)(best_score - slack)));
        if (!any(hopeful)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            if (!hopeful[lane]) continue;
            double score = ((double)x[lane] - top) / draw.temperature + gumbel(uniform[lane]);
            if (score > best_score || (score == best_score && i + lane < best))
                best = i + lane, best_score = score;
        }
    }
    return best;
}

int32_t draw_token(const float *logits, int64_t vocabulary, Draw draw) {
    int32_t likeliest = argmax(logits, vocabulary);
    if (draw.temperature == 0 || !isfinite(logits[likeliest])) return likeliest;
    draw.temperature = fminf(fmaxf(draw.temperature, MIN_TEMPERATURE), MAX_TEMPERATURE);
    return gumbel_max(logits, vocabulary, likeliest, draw);
}

Draw draw_of(const SamplingSettings *s, int64_t row, int32_t position) {
    return (Draw){
        .temperature = s->temperatures[row],
        .top_p = s->top_ps[row],
        .min_p = s->min_ps[row],
        .top_k = s->top_ks[row],
        .choice = s->choices[row],
        .position = position,
        .seed = s->seeds[row],
    };
}

static void sample_row(const void *job, int64_t row) {
    const Sample *s = job;
    s->token_ids[row] = draw_token((float *)row_of(&s->logits, row).data, s->logits.columns,
                                   draw_of(&s->settings, row, s->positions[row]));
}

void sample(const Sample *s, int64_t rows) {
    parallel_rows(rows, s->logits.columns, sample_row, s);
}

void cutoffs(const Cutoffs *c, int64_t rows) {
    for (int64_t row = 0, count = c->sample.logits.columns; row < rows; row++) {
        const float *logits = (float *)row_of(&c->sample.logits, row).data;
        c->lowest[row] = cutoff(logits, count, logits[argmax(logits, count)],
                                draw_of(&c->sample.settings, row, 0));
    }
}
