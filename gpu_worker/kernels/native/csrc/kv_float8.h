// The FP8 KV cache; `kernels/kv_float8.py` has the idea.
//
// No instruction converts such a byte, but one converts float16. E5M2 is the top half of a float16.
// E4M3, shifted into place, is a float16 that is 256 times too small, and that factor is folded
// into the scale.
#pragma once

#include "elements.h"

INLINE bool is_float8(int64_t dtype) { return dtype == FLOAT8_E4M3 || dtype == FLOAT8_E5M2; }

// What `load_float8` has to be multiplied by.
INLINE float float8_factor(int64_t dtype) { return dtype == FLOAT8_E4M3 ? 256 : 1; }

INLINE hvec load_signed_bytes(const void *from) {
#if defined(__AVX512F__)
    return (hvec)_mm256_cvtepi8_epi16(_mm_loadu_si128(from));
#elif defined(__AVX2__)
    return (hvec)_mm_cvtepi8_epi16(_mm_loadl_epi64(from));
#else
    bvec bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, hvec);
#endif
}

INLINE vec load_float8(const void *from, int64_t dtype) {
    hvec bytes = load_signed_bytes(from);
    if (dtype == FLOAT8_E5M2) return from_float16(bytes << 8);
    // The exponent's top bit now holds a copy of the sign. It must be 1 for NaN and 0 otherwise,
    // and NaN, which is all ones, is the only byte from which adding one carries into it.
    hvec bits = bytes << 7;
    return from_float16(bits ^ ((bits + 0x80) & 0x4000));
}

// As `read_at`.
INLINE vec read_float8(Span span, int64_t index, int64_t end) {
    if (end - index >= LANES) return load_float8(span.data + index, span.dtype);
    char padded[LANES] = {0};
    if (index < end) memcpy(padded, span.data + index, end - index);
    return load_float8(padded, span.dtype);
}

// To the nearest, and of two the even. Beyond the range is the largest value, and NaN stays NaN.
INLINE bvec to_float8(vec x, int64_t dtype) {
    bool e4m3 = dtype == FLOAT8_E4M3;
    uint32_t dropped = e4m3 ? 20 : 21, bias = e4m3 ? 7 : 15;
    float least_normal = e4m3 ? 0x1p-6f : 0x1p-14f;
    vec rounder = splat(least_normal * (1 << dropped));  // its last bit is worth one subnormal
    vec size = vec_min((vec)((uvec)x & 0x7FFFFFFF), splat(e4m3 ? 448 : 57344));
    uvec bits = (uvec)size - ((127 - bias) << 23);
    uvec normal = (bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped;
    uvec subnormal = (uvec)(size + rounder) - (uvec)rounder;
    uvec finite = (uvec)blend(size < least_normal, (vec)subnormal, (vec)normal);
    uvec nan = (uvec)(x != x) & 0x7F, sign = (uvec)x >> 24 & 0x80;
    return __builtin_convertvector(finite | nan | sign, bvec);
}

// Stores `count` elements, each divided by `scale`, as bytes that lie `stride` apart.
INLINE void write_float8(Span to, int64_t stride, Span from, int64_t count, float scale) {
    for (int64_t i = 0; i < count; i += LANES) {
        bvec bytes = to_float8(read_at(from, i, count) / scale, to.dtype);
        for (int64_t lane = 0; lane < min(LANES, count - i); lane++)
            to.data[(i + lane) * stride] = bytes[lane];
    }
}
