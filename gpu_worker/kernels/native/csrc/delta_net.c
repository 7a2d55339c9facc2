// The gated delta net (GDN); `kernels/delta_net.py` has the idea.
//
// Prompts and decoding take the same path, a token at a time, so chunking cannot change a bit. A
// task is one head of one request. The values of a head do not mix, so its state is cut into
// *strips* of a few of them, each [key_dim, width]. A strip stays in L1 for a tile of tokens.
#include <math.h>

#include "activations.h"
#include "layers.h"
#include "pool.h"

#define VECTORS 4  // across a strip
#define STRIP (VECTORS * LANES)
#define TILE 32       // tokens
#define CHANNELS 512  // that one task convolves

// One request's tokens in the batch.
typedef struct {
    int64_t first;   // in the batch
    int64_t tokens;  // 0 for padding
    int64_t start;   // the position of the first
    int64_t slot;
} Run;

static Run run_of(const StateBatch *batch, int64_t request) {
    int64_t first = batch->query_start_loc[request], end = batch->seq_lens[request];
    int64_t tokens = end ? batch->query_start_loc[request + 1] - first : 0;
    return (Run){first, tokens, end - tokens, batch->slots[request]};
}

// A recorded call has room for more requests than a step brings.
static int64_t count_requests(const StateBatch *batch, int64_t rows) {
    int64_t requests = 0;
    while (requests < batch->requests && batch->query_start_loc[requests] < rows) requests++;
    return requests;
}

static void zero_padding(const StateBatch *batch, const Matrix *out, int64_t rows) {
    int64_t requests = count_requests(batch, rows), token = 0;
    for (int64_t request = 0; request <= requests; request++) {
        Run next = request < requests ? run_of(batch, request) : (Run){.first = rows};
        for (; token < next.first; token++)
            memset(row_of(out, token).data, 0, out->columns * element_size(out->dtype));
        token += next.tokens;
    }
}

// ---- The convolution

static Span ring_row(const CausalConv *c, Run run, int64_t position) {
    return floats(c->ring + run.slot * c->ring_stride + position % c->ring_size * c->x.columns);
}

static void convolve_channels(const void *job, int64_t index) {
    const CausalConv *c = job;
    int64_t tasks = ceil_div(c->x.columns, CHANNELS), from = index % tasks * CHANNELS;
    int64_t end = min(from + CHANNELS, c->x.columns);
    Run run = run_of(&c->batch, index / tasks);
    for (int64_t token = 0; token < run.tokens; token++) {
        vec sums[CHANNELS / LANES] = {0};
        for (int64_t age = min(c->taps - 1, run.start + token); age >= 0; age--) {
            Span weights = row_of(&c->weight, c->taps - 1 - age);
            Span x = age <= token ? row_of(&c->x, run.first + token - age)
                                  : ring_row(c, run, run.start + token - age);
            for (int64_t i = from, at = 0; i < end; i += LANES, at++)
                sums[at] = mul_add(read_at(x, i, end), read_at(weights, i, end), sums[at]);
        }
        Span out = row_of(&c->out, run.first + token);
        for (int64_t i = from, at = 0; i < end; i += LANES, at++)
            write_at(out, i, end, activate(sums[at], SILU));
    }
    for (int64_t token = max(run.tokens - c->ring_size, 0); token < run.tokens; token++) {
        Span x = row_of(&c->x, run.first + token), kept = ring_row(c, run, run.start + token);
        for (int64_t i = from; i < end; i += LANES) write_at(kept, i, end, read_at(x, i, end));
    }
}

void causal_conv(const CausalConv *c, int64_t rows) {
    int64_t tasks = count_requests(&c->batch, rows) * ceil_div(c->x.columns, CHANNELS);
    parallel_for(tasks, convolve_channels, c);
}

// ---- The delta rule

// One token of one head. `update` is what the ring keeps: the key, the delta and the decay.
typedef struct {
    float *update;
    float *query;
    float *read;  // state @ query
    float beta;
    float overlap;  // query . key
} Token;

// A strip's part of the state, and where it lies in the head.
typedef struct {
    float *state;
    int64_t first, width;
} Strip;

// to = decay * state + outer(key, delta)
INLINE void apply(const DeltaRule *d, Strip strip, const float *update, float *to) {
    int64_t key_dim = d->key_dim, width = strip.width;
    vec deltas[VECTORS], decay = splat(update[key_dim + d->value_dim]);
    UNROLLED (v, VECTORS)
        deltas[v] = read_at(floats(update + key_dim + strip.first), v * LANES, width);
    for (int64_t i = 0; i < key_dim; i++) {
        vec key = splat(update[i]);
        UNROLLED (v, VECTORS) {
            if (v * LANES >= width) continue;
            vec kept = read_at(floats(strip.state + i * width), v * LANES, width) * decay;
            write_at(floats(to + i * width), v * LANES, width, mul_add(key, deltas[v], kept));
        }
    }
}

// Fills in a token's delta and what it reads, in one pass over the state as it was before.
INLINE void recall(const DeltaRule *d, Strip strip, const Token *token, Span values) {
    int64_t key_dim = d->key_dim, width = strip.width;
    vec by_key[VECTORS] = {0}, by_query[VECTORS] = {0};
    for (int64_t i = 0; i < key_dim; i++) {
        vec key = splat(token->update[i]), query = splat(token->query[i]);
        UNROLLED (v, VECTORS) {
            vec state = read_at(floats(strip.state + i * width), v * LANES, width);
            by_key[v] = mul_add(key, state, by_key[v]);
            by_query[v] = mul_add(query, state, by_query[v]);
        }
    }
    float decay = token->update[key_dim + d->value_dim];
    UNROLLED (v, VECTORS) {
        if (v * LANES >= width) continue;
        vec value = read_at(skip(values, strip.first), v * LANES, width);
        vec delta = (value - by_key[v] * decay) * token->beta;
        vec read = mul_add(delta, splat(token->overlap), by_query[v] * decay);
        write_at(floats(token->update + key_dim + strip.first), v * LANES, width, delta);
        write_at(floats(token->read + strip.first), v * LANES, width, read);
    }
}

// One head of one request.
typedef struct {
    const DeltaRule *rule;
    Run run;
    int64_t head;
    int64_t applied;  // the tokens that the stored state holds
    int64_t settled;  // and will hold; later ones go to `ahead`
    float *stored, *ahead;
    float *ring;
    Token tokens[TILE];
} Head;

INLINE int64_t update_size(const DeltaRule *d) { return d->key_dim + d->value_dim + 1; }

static float *ring_entry(const Head *h, int64_t position) {
    return h->ring + position % h->rule->lag * update_size(h->rule);
}

// Where a strip is, once it holds this many tokens.
INLINE Strip strip_at(const Head *h, int64_t count, int64_t first, int64_t width) {
    float *state = count <= h->settled ? h->stored : h->ahead;
    return (Strip){state + first * h->rule->key_dim, first, width};
}

// Takes a strip through some positions. Those before the request's first come from the ring.
INLINE void advance(const Head *h, int64_t from, int64_t to, int64_t first, int64_t width) {
    const DeltaRule *d = h->rule;
    Run run = h->run;
    int64_t column = 2 * d->key_heads * d->key_dim + h->head * d->value_dim;
    for (int64_t position = from; position < to; position++) {
        Strip strip = strip_at(h, position, first, width);
        const Token *token = position < run.start ? NULL : &h->tokens[position - from];
        if (token)
            recall(d, strip, token,
                   skip(row_of(&d->mixed, run.first + position - run.start), column));
        if (position < max(h->settled, run.start + run.tokens - 1))  // else nothing would read it
            apply(d, strip, token ? token->update : ring_entry(h, position),
                  strip_at(h, position + 1, first, width).state);
    }
}

static void advance_strips(const Head *h, int64_t from, int64_t to) {
    int64_t first = 0, value_dim = h->rule->value_dim;
    for (; first + STRIP <= value_dim; first += STRIP) advance(h, from, to, first, STRIP);
    if (first < value_dim) advance(h, from, to, first, value_dim - first);
}

static float dot(Span a, Span b, int64_t width) {
    vec sums = splat(0);
    for (int64_t i = 0; i < width; i += LANES)
        sums = mul_add(read_at(a, i, width), read_at(b, i, width), sums);
    return sum_lanes(sums);
}

static void rescale(Span x, int64_t width, float length, float eps, float *out) {
    float factor = length / sqrtf(dot(x, x, width) + eps);
    for (int64_t i = 0; i < width; i += LANES)
        write_at(floats(out), i, width, read_at(x, i, width) * factor);
}

static float element(const Matrix *matrix, int64_t row, int64_t column) {
    return read_at(row_of(matrix, row), column, column + 1)[0];
}

static void prepare(const Head *h, int64_t row, Token *token) {
    const DeltaRule *d = h->rule;
    int64_t key_dim = d->key_dim, key_head = h->head / (d->value_heads / d->key_heads);
    Span query = skip(row_of(&d->mixed, row), key_head * key_dim);
    rescale(query, key_dim, 1 / sqrtf(key_dim), d->key_eps, token->query);
    rescale(skip(query, d->key_heads * key_dim), key_dim, 1, d->key_eps, token->update);
    token->overlap = dot(floats(token->query), floats(token->update), key_dim);
    token->beta = 1 / (1 + expf(-element(&d->betas, row, h->head)));
    float step = element(&d->steps, row, h->head) + d->step_bias[h->head];
    float softplus = fmaxf(step, 0) + log1pf(expf(-fabsf(step)));
    token->update[key_dim + d->value_dim] = expf(-d->rates[h->head] * softplus);
}

static void finish(const Head *h, int64_t row, const Token *token) {
    const DeltaRule *d = h->rule;
    int64_t width = d->value_dim, position = h->run.start + row - h->run.first;
    Span read = floats(token->read), gates = skip(row_of(&d->gates, row), h->head * width);
    Span out = skip(row_of(&d->out, row), h->head * width);
    normalize(read, mean_square(read, width), floats(d->norm), width, d->eps, read);
    for (int64_t i = 0; i < width; i += LANES)
        write_at(out, i, width, read_at(read, i, width) * activate(read_at(gates, i, width), SILU));
    if (position >= h->settled)
        memcpy(ring_entry(h, position), token->update, update_size(d) * sizeof(float));
}

static void run_head(const void *job, int64_t index) {
    const DeltaRule *d = job;
    Run run = run_of(&d->batch, index / d->value_heads);
    if (!run.tokens) return;
    int64_t head = index % d->value_heads, size = d->key_dim * d->value_dim;
    int64_t end = run.start + run.tokens, token_size = 2 * update_size(d);
    int32_t *count = d->applied + run.slot * d->applied_stride + head;
    Head h = {
        .rule = d,
        .run = run,
        .head = head,
        .applied = min(max(max(*count, run.start - d->lag), 0), run.start),
        .stored = d->state + run.slot * d->state_stride + head * size,
        .ahead = scratch(SCRATCH_TASK, (size + TILE * token_size) * sizeof(float)),
        .ring = d->lag ? d->updates + run.slot * d->updates_stride + head * d->lag * update_size(d)
                       : NULL,
    };
    *count = h.settled = max(h.applied, end - d->lag);
    for (int64_t i = 0; i < TILE; i++) {
        float *query = h.ahead + size + i * token_size, *read = query + d->key_dim;
        h.tokens[i] = (Token){.query = query, .read = read, .update = read + d->value_dim};
    }
    if (!run.start) memset(h.stored, 0, size * sizeof(float));
    advance_strips(&h, h.applied, run.start);
    for (int64_t token = 0; token < run.tokens; token += TILE) {
        int64_t tile = min(TILE, run.tokens - token), row = run.first + token;
        for (int64_t i = 0; i < tile; i++) prepare(&h, row + i, &h.tokens[i]);
        advance_strips(&h, run.start + token, run.start + token + tile);
        for (int64_t i = 0; i < tile; i++) finish(&h, row + i, &h.tokens[i]);
    }
}

void delta_rule(const DeltaRule *d, int64_t rows) {
    zero_padding(&d->batch, &d->out, rows);
    parallel_for(count_requests(&d->batch, rows) * d->value_heads, run_head, d);
}
