// Integer dot products within the lanes of a vector: codes, which are unsigned, times signed
// activations. Instruction sets differ in how much one step takes, and all give the same sums.
#pragma once

#include "simd.h"

typedef uint16_t short_vec __attribute__((vector_size(4 * LANES)));

typedef enum {
    BYTES,         // four products of bytes, added to a sum of 32 bits
    NARROW_BYTES,  // the same, added to two sums of 16 bits. Codes of 8 bits would saturate
    SHORTS,        // two products of 16-bit numbers, added to a sum of 32 bits
} Dot;

#if defined(__AVX512F__)
#define X86(name, ...) (uvec) _mm512_##name(__VA_ARGS__)
typedef __m512i x86_vec;
#elif defined(__AVX2__)
#define X86(name, ...) (uvec) _mm256_##name(__VA_ARGS__)
typedef __m256i x86_vec;
#endif

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
INLINE Dot dot_for(int bits) { return (void)bits, BYTES; }
#elif defined(X86)
INLINE Dot dot_for(int bits) { return bits < 8 ? NARROW_BYTES : SHORTS; }
#else
INLINE Dot dot_for(int bits) { return (void)bits, SHORTS; }
#endif

// Arm's instruction takes both sides as signed.
#if defined(__ARM_FEATURE_DOTPROD)
#define SIGNED_CODES true
#else
#define SIGNED_CODES false
#endif

// Sums wrap around, so only the last value of one has to be in range.
INLINE uvec dot_add(Dot dot, uvec sums, uvec codes, uvec x) {
    (void)dot;
#if defined(__AVX512VNNI__)
    return X86(dpbusd_epi32, (x86_vec)sums, (x86_vec)codes, (x86_vec)x);
#elif defined(__AVXVNNI__)
    return X86(dpbusd_avx_epi32, (x86_vec)sums, (x86_vec)codes, (x86_vec)x);
#elif defined(__ARM_FEATURE_DOTPROD)
    return (uvec)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)x);
#elif defined(X86)
    if (dot == SHORTS)
        sums += X86(madd_epi16, (x86_vec)codes, (x86_vec)x);
    else
        sums = (uvec)((short_vec)sums + (short_vec)X86(maddubs_epi16, (x86_vec)codes, (x86_vec)x));
    // Or else the compiler forms all of a run's products first, and runs out of registers.
    __asm__("" : "+v"(sums));
    return sums;
#else
    uvec products = (uvec)((short_vec)codes * (short_vec)x);  // 255 * 127 fits
    return sums + (uvec)((ivec)(products << 16) >> 16) + (uvec)((ivec)products >> 16);
#endif
}

INLINE vec dot_total(Dot dot, uvec sums) {
    (void)dot;
#if defined(X86)
    if (dot == NARROW_BYTES) sums = X86(madd_epi16, (x86_vec)sums, (x86_vec)((short_vec){0} + 1));
#endif
    return __builtin_convertvector((ivec)sums, vec);
}
