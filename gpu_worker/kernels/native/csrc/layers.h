// The part of `layers.c` that other kernels use.
#pragma once

#include "elements.h"

// RMS norm of one span. `out` may be `x`.
void normalize(Span x, Span weight, int64_t width, float eps, Span out);
