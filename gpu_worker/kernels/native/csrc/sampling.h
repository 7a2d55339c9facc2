// The part of `sampling.c` that other kernels use.
#pragma once

#include "kernels.h"

// One row of `SamplingMetadata`.
typedef struct {
    float temperature, top_p, min_p;
    int32_t top_k, choice, position;
    int64_t seed;
} Draw;

Draw draw_of(const SamplingSettings *settings, int64_t row, int32_t position);
int32_t draw_token(const float *logits, int64_t vocabulary, Draw draw);
