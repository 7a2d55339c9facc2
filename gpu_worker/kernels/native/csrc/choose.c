// The end of a step: from logits to tokens in the request table.
#include <math.h>

#include "elements.h"
#include "pool.h"
#include "sampling.h"

enum { NO_TOKEN = -1, REJECTED = -2, NOT_DRAFTED = -3 };  // as in `kernels/step.py`

static void apply_bitmask(float *logits, int64_t vocabulary, const int32_t *words) {
    for (int64_t token = 0; token < vocabulary; token++)
        logits[token] = words[token / 32] >> token % 32 & 1 ? logits[token] : -INFINITY;
}

// `end` points just past the output, which has `produced` tokens.
static void forbid_bad_words(float *logits, const LogitSettings *s, int64_t row, const int32_t *end,
                             int64_t produced) {
    const int32_t *ids = s->bad_ids + row * s->width, *lens = s->bad_lens + row * s->width;
    for (int64_t last = 0; last < s->bad_counts[row]; last++) {
        int64_t before = lens[last] - 1;
        if (before < 0 || before > produced) continue;
        if (!memcmp(ids + last - before, end - before, before * sizeof *ids))
            logits[ids[last]] = -INFINITY;
    }
}

// Repetition counts the prompt and the output; frequency and presence, the output alone.
static void penalise(float *logits, int64_t vocabulary, const float *penalties,
                     const int32_t *history, int64_t prompt_len, int64_t length) {
    float repetition = penalties[0], frequency = penalties[1], presence = penalties[2];
    const int32_t done = -1;
    int32_t *produced = scratch(SCRATCH_TASK, vocabulary * sizeof(int32_t));
    for (int64_t i = 0; i < length; i++) produced[history[i]] = 0;
    for (int64_t i = prompt_len; i < length; i++) produced[history[i]]++;
    for (int64_t i = 0; i < length; i++) {
        int32_t token = history[i], count = produced[token];
        if (count == done) continue;
        float lowered = logits[token] > 0 ? logits[token] / repetition : logits[token] * repetition;
        logits[token] = lowered - frequency * count - presence * (count > 0);
        produced[token] = done;
    }
}

static void adjust(const Choose *c, int64_t sample, float *logits, int64_t position) {
    const LogitSettings *s = &c->settings;
    int64_t row = c->samples.rows[sample], own = row * s->width, prompt_len = s->prompt_lens[row];
    int64_t vocabulary = c->logits.columns, words = ceil_div(vocabulary, 32);
    const int32_t *history = c->table.tokens + row * c->table.max_len;
    for (int64_t i = own; i < own + s->bias_counts[row]; i++)
        logits[s->bias_ids[i]] += s->biases[i];
    if (position < s->min_lens[row])
        for (int64_t i = 0; i < s->stop_counts[row]; i++) logits[s->stop_ids[own + i]] = -INFINITY;
    forbid_bad_words(logits, s, row, history + position, position - prompt_len);
    if (s->restricted[row]) apply_bitmask(logits, vocabulary, s->allowed + row * words);
    if (c->bitmask.indices && c->bitmask.indices[sample] >= 0)
        apply_bitmask(logits, vocabulary, c->bitmask.words + c->bitmask.indices[sample] * words);
    if (s->penalised[row])
        penalise(logits, vocabulary, s->penalties + 3 * row, history, prompt_len, position);
}

static float log_sum_exp(const float *logits, int64_t count) {
    vec tops = splat(-INFINITY);
    for (int64_t i = 0; i < count; i += LANES) tops = vec_max(tops, logits_at(logits, i, count));
    float top = max_lanes(tops);
    double total = 0;
    for (int64_t i = 0; i < count; i += LANES)
        total += sum_lanes(vec_exp(logits_at(logits, i, count) - top));
    return top + log(total);
}

// The `wanted` highest logits and their ids, best first. Among equals the lowest id comes first.
static void find_best(const float *logits, int64_t count, int64_t wanted, float *best, float *ids) {
    int64_t found = 0;
    for (int64_t i = 0; wanted && i < count; i += LANES) {
        if (found == wanted && !any(logits_at(logits, i, count) > best[wanted - 1])) continue;
        for (int64_t token = i; token < min(i + LANES, count); token++) {
            if (found == wanted && !(logits[token] > best[wanted - 1])) continue;
            int64_t at = found < wanted ? found++ : wanted - 1;
            for (; at > 0 && logits[token] > best[at - 1]; at--)
                best[at] = best[at - 1], ids[at] = ids[at - 1];
            best[at] = logits[token], ids[at] = token;
        }
    }
}

static void report(const Choose *c, int64_t sample, const float *logits, int32_t chosen) {
    const LogitSettings *s = &c->settings;
    int64_t row = c->samples.rows[sample], offset = c->samples.offsets[sample];
    int64_t wanted = s->logprob_counts[row] - 1, listed = s->logprob_id_counts[row];
    int64_t index = c->samples.result_indices[sample - offset] + offset;
    float *out = (float *)row_of(&c->logprobs, index).data, *ids = out + c->logprobs.columns / 2 + 1;
    const int32_t *named = s->logprob_ids + row * s->width;
    out[0] = logits[chosen];
    for (int64_t i = 0; i < listed; i++) out[1 + i] = logits[named[i]], ids[i] = named[i];
    find_best(logits, c->logits.columns, wanted - listed, out + 1, ids);
    float log_total = log_sum_exp(logits, c->logits.columns);
    for (int64_t i = 0; i <= wanted; i++) out[i] -= log_total;
}

typedef struct {
    const Choose *choose;
    int32_t *chosen;  // by sample
} ChooseJob;

static void choose_token(const void *job, int64_t sample) {
    const ChooseJob *j = job;
    const Choose *c = j->choose;
    int64_t row = c->samples.rows[sample], vocabulary = c->logits.columns;
    int64_t position = c->table.computed[row] + c->samples.offsets[sample];
    if (c->drafting) position += 1 + c->table.drafted[row];
    float *logits = (float *)row_of(&c->logits, sample).data, *unchanged = NULL;
    if (c->settings.logprob_counts[row] && !c->drafting) {
        size_t bytes = vocabulary * sizeof *logits;
        unchanged = memcpy(scratch(SCRATCH_OPERANDS, bytes), logits, bytes);
    }
    adjust(c, sample, logits, position);
    Draw draw = draw_of(&c->draws, row, position - c->settings.prompt_lens[row]);
    int32_t token = draw_token(logits, vocabulary, draw);
    if (unchanged) report(c, sample, unchanged, token);
    j->chosen[sample] = isfinite(logits[token]) ? token : NO_TOKEN;
}

static void add_draft(const RequestTable *table, int64_t row, int32_t token) {
    int64_t position = table->computed[row] + 1 + table->drafted[row];
    if (token == NO_TOKEN || position >= table->max_len) return;
    table->tokens[row * table->max_len + position] = token;
    table->drafted[row]++;
}

// Moves the row past the drafts that stand, and gives it its next input.
static void verify(const RequestTable *table, int64_t row, const int32_t *chosen, int64_t span,
                   int32_t *out) {
    int32_t *places = table->tokens + row * table->max_len + table->computed[row];
    int64_t drafts = min(table->drafted[row], span - 1), accepted = 0;
    while (accepted < drafts && places[accepted] == chosen[accepted] &&
           chosen[accepted + 1] != NO_TOKEN)
        accepted++;
    table->computed[row] += accepted;
    if (table->computed[row] < table->max_len) places[accepted] = max(chosen[accepted], 0);
    for (int64_t at = 0; at < span; at++)
        out[at] = at <= accepted ? chosen[at] : at <= drafts ? REJECTED : NOT_DRAFTED;
}

void choose(const Choose *c, int64_t samples) {
    ChooseJob job = {c, scratch(SCRATCH_JOB, samples * sizeof(int32_t))};
    parallel_rows(samples, c->logits.columns, choose_token, &job);
    // Only now, since a later sample's history holds the draft that an earlier sample replaces.
    for (int64_t first = 0; first < samples; first++) {
        int64_t row = c->samples.rows[first], span = c->samples.spans[first];
        if (!span) continue;
        if (c->drafting)
            add_draft(&c->table, row, job.chosen[first]);
        else
            verify(&c->table, row, job.chosen + first, span,
                   c->token_ids + c->samples.result_indices[first]++);
    }
}
