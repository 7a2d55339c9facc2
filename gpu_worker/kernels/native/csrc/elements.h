// Loads and stores in any of the three float types. Arithmetic is always in float32.
#pragma once

#include "kernels.h"
#include "simd.h"

// Consecutive elements of one type, such as a row of a matrix.
typedef struct {
    char *data;
    int64_t dtype;
} Span;

INLINE int64_t element_size(int64_t dtype) { return dtype == FLOAT32 ? 4 : dtype >= INT8 ? 1 : 2; }
INLINE Span floats(const float *data) { return (Span){(char *)data, FLOAT32}; }
INLINE Span skip(Span span, int64_t count) {
    return (Span){span.data + count * element_size(span.dtype), span.dtype};
}
INLINE Span row_of(const Matrix *matrix, int64_t row) {
    return skip((Span){matrix->data, matrix->dtype}, row * matrix->stride);
}

// The vector at `index` of a span that ends at `end`. Lanes past the end are zero, and not read.
INLINE vec read_at(Span span, int64_t index, int64_t end) {
    const char *from = skip(span, index).data;
    vec padded;
    if (__builtin_expect(end - index < LANES, 0)) {
        padded = splat(0);
        if (index < end) memcpy(&padded, from, (end - index) * element_size(span.dtype));
        from = (const char *)&padded;
    }
    if (span.dtype == FLOAT32) return load_vec(from);
    hvec halves;
    memcpy(&halves, from, sizeof halves);
    return span.dtype == BFLOAT16 ? from_bfloat16(halves) : from_float16(halves);
}

// Lanes past the end are not written.
INLINE void write_at(Span span, int64_t index, int64_t end, vec x) {
    bool partial = __builtin_expect(end - index < LANES, 0);
    vec padded;
    char *to = partial ? (char *)&padded : skip(span, index).data;
    if (span.dtype == FLOAT32) {
        store_vec(to, x);
    } else {
        hvec halves = span.dtype == BFLOAT16 ? to_bfloat16(x) : to_float16(x);
        memcpy(to, &halves, sizeof halves);
    }
    if (partial) memcpy(skip(span, index).data, to, (end - index) * element_size(span.dtype));
}

// Whether products of this type are computed on bfloat16 pairs, and not widened to float32.
INLINE bool uses_pairs(int64_t dtype) { return HAS_PAIRS && dtype == BFLOAT16; }

// What a lane holds in a product: one float32, or a pair. Moving it as a float keeps its bits.
typedef float __attribute__((may_alias)) Word;
