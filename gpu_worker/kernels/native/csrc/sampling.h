// The part of `sampling.c` that other kernels use.
#pragma once

#include <math.h>

#include "elements.h"

// Lanes past the end are minus infinity.
INLINE vec logits_at(const float *logits, int64_t index, int64_t end) {
    if (end - index >= LANES) return load_vec(logits + index);
    return blend(lane_indices(index) < (int32_t)end, read_at(floats(logits), index, end),
                 splat(-INFINITY));
}

// One row of `SamplingMetadata`.
typedef struct {
    float temperature, top_p, min_p;
    int32_t top_k, choice, position;
    int64_t seed;
} Draw;

Draw draw_of(const SamplingSettings *settings, int64_t row, int32_t position);
int32_t draw_token(const float *logits, int64_t vocabulary, Draw draw);
