// One vector type and the few operations on it that differ between instruction sets.
//
// `vec` is a GCC vector extension, so +, *, & and comparisons work lane by lane everywhere. The
// build forbids the compiler to fuse or reorder arithmetic: what is written here is what rounds.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define REGISTERS 32
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define REGISTERS 16
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define REGISTERS 32
#else
#define LANES 4
#define REGISTERS 16
#endif

// Inlined with constant arguments, a function is a template: its branches and loops fold away.
#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)  // it takes GCC's number as a factor, and leaves shorter loops as they are
#pragma clang diagnostic ignored "-Wpass-failed"  // a count need not be a constant
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 32") for (int i = 0; i < (count); i++)
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));  // comparisons give 0 or -1
typedef uint16_t hvec __attribute__((vector_size(2 * LANES)));
typedef int8_t bvec __attribute__((vector_size(LANES)));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec blend(ivec mask, vec yes, vec no) {
    return (vec)((mask & (ivec)yes) | (~mask & (ivec)no));
}

INLINE vec load_vec(const void *from) {
    vec x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store_vec(void *to, vec x) { memcpy(to, &x, sizeof x); }

// The same 32 bits in every lane.
INLINE uvec splat_bits(const void *from) {
    uint32_t bits;
    memcpy(&bits, from, sizeof bits);
    return bits + (uvec){0};
}

// Replaces each byte, which is below 16, with that entry of the table.
INLINE uvec look_up_bytes(const uint8_t table[16], uvec indices) {
#if defined(__AVX512F__)
    __m512i tables = _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table));
    return (uvec)_mm512_shuffle_epi8(tables, (__m512i)indices);
#elif defined(__AVX2__)
    __m256i tables = _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table));
    return (uvec)_mm256_shuffle_epi8(tables, (__m256i)indices);
#elif defined(__aarch64__)
    return (uvec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
#else
    uint8_t *bytes = (uint8_t *)&indices;
#pragma GCC unroll 1
    for (size_t i = 0; i < sizeof indices; i++) bytes[i] = table[bytes[i]];
    return indices;
#endif
}

// Asks for a cache line, as far as L2: more of those requests can be in flight than of L1's.
INLINE void prefetch(const void *address) { __builtin_prefetch(address, 0, 2); }

// first, first + 1, ...
INLINE ivec lane_indices(int32_t first) {
    static const int32_t counting[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load_vec(counting) + first;
}

// The first or the second halves of two vectors, with their lanes taken in turn.
INLINE vec zip(vec a, vec b, int half) {
#define PAIR(i) a[half * LANES / 2 + (i)], b[half * LANES / 2 + (i)]
#if LANES == 4
    return (vec){PAIR(0), PAIR(1)};
#elif LANES == 8
    return (vec){PAIR(0), PAIR(1), PAIR(2), PAIR(3)};
#else
    return (vec){PAIR(0), PAIR(1), PAIR(2), PAIR(3), PAIR(4), PAIR(5), PAIR(6), PAIR(7)};
#endif
}

// Zipping the first half of the rows with the second, log2(LANES) times, transposes them.
INLINE void transpose(vec rows[LANES]) {
    UNROLLED (pass, __builtin_ctz(LANES)) {
        vec zipped[LANES];
        UNROLLED (r, LANES) zipped[r] = zip(rows[r / 2], rows[(r + LANES) / 2], r % 2);
        memcpy(rows, zipped, sizeof zipped);
    }
}

// mul_add is a * b + c. vec_max and vec_min give b when either is NaN. any tests a comparison.
#if defined(__AVX512F__)

INLINE vec mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE bool any(ivec mask) { return _mm512_movepi32_mask((__m512i)mask); }
INLINE float sum_lanes(vec x) { return _mm512_reduce_add_ps(x); }
INLINE float max_lanes(vec x) { return _mm512_reduce_max_ps(x); }
INLINE uvec zero_extend(hvec x) { return (uvec)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE ivec load_int8(const void *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}
INLINE vec from_float16(hvec x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE hvec to_float16(vec x) { return (hvec)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#else

INLINE float sum_lanes(vec x) {
    float sum = x[0];
    for (int lane = 1; lane < LANES; lane++) sum += x[lane];
    return sum;
}

INLINE float max_lanes(vec x) {
    float most = x[0];
    for (int lane = 1; lane < LANES; lane++) most = x[lane] > most ? x[lane] : most;
    return most;
}

#if defined(__AVX2__)

INLINE vec mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vec_max(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec vec_min(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE bool any(ivec mask) { return _mm256_movemask_ps((__m256)mask); }
INLINE uvec zero_extend(hvec x) { return (uvec)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE ivec load_int8(const void *from) {
    return (ivec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
}
INLINE vec from_float16(hvec x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE hvec to_float16(vec x) { return (hvec)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#else

INLINE vec vec_max(vec a, vec b) { return blend(a > b, a, b); }
INLINE vec vec_min(vec a, vec b) { return blend(a < b, a, b); }
INLINE bool any(ivec mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE uvec zero_extend(hvec x) { return __builtin_convertvector(x, uvec); }
INLINE ivec load_int8(const void *from) {
    bvec bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(bytes, ivec);
}

#if defined(__aarch64__)

INLINE vec mul_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec from_float16(hvec x) { return vcvt_f32_f16((float16x4_t)x); }
INLINE hvec to_float16(vec x) { return (hvec)vcvt_f16_f32(x); }

#else

INLINE vec mul_add(vec a, vec b, vec c) { return a * b + c; }

// Shifted into place, a float16 is a float32 whose exponent is 112 too low.
INLINE vec from_float16(hvec x) {
    uvec bits = zero_extend(x), magnitude = bits & 0x7FFF;
    uvec special = (uvec)(magnitude >= 0x7C00) & 0x7F800000;
    return (vec)((uvec)((vec)(magnitude << 13) * 0x1p112f) | special | (bits & 0x8000) << 16);
}

INLINE hvec to_float16(vec x) {
    uvec bits = (uvec)x & 0x7FFFFFFF;
    vec size = (vec)bits;
    uvec normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
    uvec subnormal = (uvec)(size + 0.5f) - (uvec)splat(0.5f);  // the addition does the rounding
    uvec special = ((uvec)(size != size) & 0x200) | 0x7C00;
    vec finite = blend(size < 0x1p-14f, (vec)subnormal, (vec)normal);
    uvec half = (uvec)blend(size < 0x1p16f, finite, (vec)special);
    return __builtin_convertvector(half | ((uvec)x >> 16 & 0x8000), hvec);
}

#endif
#endif
#endif

// A bfloat16 is the top half of a float32. A *pair* is two of them in one 32-bit lane.
INLINE vec from_bfloat16(hvec x) { return (vec)(zero_extend(x) << 16); }
INLINE vec first_of_pairs(vec pairs) { return (vec)((uvec)pairs << 16); }
INLINE vec second_of_pairs(vec pairs) { return (vec)((uvec)pairs & 0xFFFF0000); }

// mul_add_pairs adds both products of each pair to c. Kernels use it only where it is one
// instruction, which does twice the work of mul_add.
#if defined(__AVX512BF16__)

#define HAS_PAIRS true
INLINE vec mul_add_pairs(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}
INLINE hvec to_bfloat16(vec x) { return (hvec)_mm512_cvtneps_pbh(x); }

#else

#define HAS_PAIRS false
INLINE vec mul_add_pairs(vec a, vec b, vec c) {
    c = mul_add(second_of_pairs(a), second_of_pairs(b), c);
    return mul_add(first_of_pairs(a), first_of_pairs(b), c);
}

INLINE hvec to_bfloat16(vec x) {
    uvec nearest_even = (uvec)x + 0x7FFF + ((uvec)x >> 16 & 1);
    uvec bits = (uvec)blend(x == x, (vec)nearest_even, splat(__builtin_nanf("")));
    return __builtin_convertvector(bits >> 16, hvec);
}

#endif

// e^x to about one part in 10^7. It is exactly 1 at 0, exactly 0 below -88, and keeps a NaN.
// With x = n ln 2 + r, e^r is a short series and 2^n is written straight into an exponent.
INLINE vec vec_exp(vec x) {
    const float rounder = 0x1.8p23f + 127;  // adding it leaves n + 127 in the lowest bits
    x = vec_min(splat(88), vec_max(splat(-88), x));
    vec biased = mul_add(x, splat(1.44269504f), splat(rounder)), n = biased - rounder;
    vec r = mul_add(n, splat(2.12194440e-4f), mul_add(n, splat(-0.693359375f), x));
    vec series = splat(1.0f / 720);
    series = mul_add(series, r, splat(1.0f / 120));
    series = mul_add(series, r, splat(1.0f / 24));
    series = mul_add(series, r, splat(1.0f / 6));
    series = mul_add(series, r, splat(0.5f));
    series = mul_add(series, r, splat(1));
    series = mul_add(series, r, splat(1));
    return series * (vec)((uvec)biased << 23);
}
