// The two ends of a replayed step: reading its batch from the request table, and writing its
// tokens back. They do what `build_batch` and `Sampler.choose` do in Python.
#include <math.h>

#include "elements.h"
#include "pool.h"
#include "sampling.h"

void build_batch(const BuildBatch *b, int64_t requests) {
    const RequestTable *table = &b->table;
    int64_t token = 0, size = table->block_size;
    for (int64_t request = 0; request < requests; request++) {
        int64_t row = b->rows[request], first = table->computed[row] + b->offsets[request];
        int64_t end = first + b->lens[request];
        const int32_t *blocks = table->block_tables + row * table->max_blocks;
        b->query_start_loc[request] = token;
        b->seq_lens[request] = end;
        memcpy(b->block_tables + request * table->max_blocks, blocks,
               ceil_div(end, size) * sizeof *blocks);
        for (int64_t position = first; position < end; position++, token++) {
            b->token_rows[token] = row;
            b->token_ids[token] = table->tokens[row * table->max_len + position];
            b->positions[token] = position;
            b->slot_mapping[token] = blocks[position / size] * size + position % size;
        }
    }
    b->query_start_loc[requests] = token;
}

// Repetition counts the prompt and the output; frequency and presence, the output alone.
static void penalise(float *logits, int64_t vocabulary, const float *penalties,
                     const int32_t *history, int64_t prompt_len, int64_t length) {
    float repetition = penalties[0], frequency = penalties[1], presence = penalties[2];
    if (repetition == 1 && frequency == 0 && presence == 0) return;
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

static void choose_token(const void *job, int64_t sample) {
    const Choose *c = job;
    int64_t token = c->sampled_tokens[sample], row = c->token_rows[token];
    int64_t position = c->positions[token] + 1, prompt_len = c->table.prompt_lens[row];
    float *logits = (float *)row_of(&c->logits, sample).data;
    penalise(logits, c->logits.columns, c->penalties + 3 * row,
             c->table.tokens + row * c->table.max_len, prompt_len, position);
    c->token_ids[sample] =
        draw_token(logits, c->logits.columns, draw_of(&c->settings, row, position - prompt_len));
}

void choose(const Choose *c, int64_t samples) {
    parallel_rows(samples, c->logits.columns, choose_token, c);
    // Only now, since a later sample's history holds the draft that an earlier sample replaces.
    for (int64_t sample = 0; sample < samples; sample++) {
        int64_t token = c->sampled_tokens[sample], row = c->token_rows[token];
        int32_t chosen = c->token_ids[sample];
        int64_t position = c->positions[token] + 1;
        if (position < c->table.max_len)
            c->table.tokens[row * c->table.max_len + position] = chosen;
        if (!isfinite(((float *)row_of(&c->logits, sample).data)[chosen]))
            c->token_ids[sample] = -1;
    }
}
