// The part of `layers.c` that other kernels use.
#pragma once

#include "elements.h"

float mean_square(Span x, int64_t width);

// x / sqrt(mean_square + eps) * weight. `out` may be `x`, and a weight with no data is 1.
void normalize(Span x, float mean_square, Span weight, int64_t width, float eps, Span out);
