// The start of a step: update the request table, draft from it, and read the batch from it.
#include "elements.h"

void apply_writes(const ApplyWrites *w, int64_t rows) {
    (void)rows;
    for (int64_t i = 0; i < *w->length; i++) w->memory[w->pairs[2 * i]] = w->pairs[2 * i + 1];
    *w->length = 0;
}

void draft_ngrams(const DraftNgrams *d, int64_t requests) {
    for (int64_t request = 0; request < requests; request++) {
        int64_t row = d->rows[request], most = d->wanted[request];
        if (!most) continue;
        int64_t before = d->table.computed[row], reach = min(before, d->look_back);
        int32_t *newest = d->table.tokens + row * d->table.max_len + before;
        int64_t best = 0, nearest = 0;
        for (int64_t distance = 1; distance <= reach && best < d->longest; distance++) {
            int64_t length = 0, limit = min(d->longest, before - distance + 1);
            while (length < limit && newest[-length - distance] == newest[-length]) length++;
            if (length > best) best = length, nearest = distance;
        }
        int64_t count = best < d->shortest ? 0 : best < d->longest ? min(most, best - 1) : most;
        for (int64_t ahead = 1; ahead <= count; ahead++) newest[ahead] = newest[ahead - nearest];
        d->table.drafted[row] = count;
    }
}

// A padding token has no slot.
static void pad(const BuildBatch *b, int64_t start, int64_t end) {
    for (int64_t token = start; token < end; token++) {
        b->token_ids[token] = b->positions[token] = 0;
        for (int64_t group = 0; group < b->table.groups; group++)
            b->slot_mappings[group * b->max_tokens + token] = -1;
    }
}

static void locate(const BuildBatch *b, int64_t request, int64_t first, int64_t length) {
    const RequestTable *table = &b->table;
    int64_t row = b->requests.rows[request], start = b->requests.query_start_loc[request];
    int64_t size = b->block_size;
    for (int64_t i = 0; i < length; i++) {
        b->token_ids[start + i] = table->tokens[row * table->max_len + first + i];
        b->positions[start + i] = first + i + table->rope_shifts[row];
    }
    for (int64_t group = 0; group < table->groups; group++) {
        const int32_t *own = table->block_tables + (group * table->rows + row) * table->max_blocks;
        memcpy(b->block_tables + (group * b->max_requests + request) * b->max_blocks, own,
               ceil_div(first + length, size) * sizeof *own);
        int64_t *slots = b->slot_mappings + group * b->max_tokens + start;
        for (int64_t at = first; at < first + length; at++)
            *slots++ = own[at / size] * size + at % size;
    }
}

void build_batch(const BuildBatch *b, int64_t requests) {
    const RequestTable *table = &b->table;
    const int32_t *starts = b->requests.query_start_loc;
    for (int64_t request = 0; request < requests; request++) {
        int64_t row = b->requests.rows[request], length = starts[request + 1] - starts[request];
        if (row == table->rows - 1) {
            b->seq_lens[request] = 0;
            pad(b, starts[request], starts[request + 1]);
            continue;
        }
        int64_t first = table->computed[row] + b->requests.offsets[request];
        if (b->drafting)
            first += table->drafted[row];
        else
            table->computed[row] += length - b->requests.drafts[request];
        b->seq_lens[request] = first + length;
        locate(b, request, first, length);
    }
    // A replay has room for the largest batch, and reads no further than its own.
    if (requests == b->max_requests) pad(b, starts[requests], b->max_tokens);
}
