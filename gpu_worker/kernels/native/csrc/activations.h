// The activations, and the soft cap. Each is one sigmoid, and so costs one exponential.
#pragma once

#include "kernels.h"
#include "simd.h"

// GELU's (1 + tanh(u)) / 2 is the sigmoid of 2u, where u = sqrt(2 / pi) * (x + 0.044715 x^3).
INLINE vec activate(vec x, int64_t activation) {
    vec inner = activation == GELU_TANH ? x * (1.59576912f + 0.0713548163f * x * x) : x;
    return (activation == SIGMOID ? splat(1) : x) / (1 + vec_exp(-inner));
}

// cap * tanh(x / cap)
INLINE vec capped(vec x, float cap) { return cap - 2 * cap / (1 + vec_exp(x * (2 / cap))); }
