// Rounds a row of activations to 8 bits, into the records that `quantized_matmul.h` describes.
//
// Runs are taken LANES at a time, so that what is worked out once for a run has a lane of its own.
#include "pool.h"
#include "quantized_matmul.h"

#define SMALLEST_TOP 1e-30f  // 127 over it is finite

// Of two sizes. By its bits a NaN is larger than any number, so it is kept.
INLINE vec larger(vec a, vec b) {
    ivec first = (ivec)a, second = (ivec)b;
    UNROLLED (i, LANES) first[i] = first[i] > second[i] ? first[i] : second[i];
    return (vec)first;
}

INLINE vec add_shorts(vec a, vec b) { return (vec)((short_vec)a + (short_vec)b); }

// Lane i of the result combines all the lanes of vector i.
INLINE vec combine_each(vec vectors[LANES], vec combine(vec, vec)) {
    UNROLLED (pass, __builtin_ctz(LANES)) {
        int half = LANES / 2 >> pass;
        UNROLLED (i, half) {
            vec a = vectors[i], b = vectors[half + i];
            vectors[i] = combine(zip(a, b, 0), zip(a, b, 1));
        }
    }
    return vectors[0];
}

// The largest size in each of `count` runs.
INLINE vec find_tops(const float *x, int run, int count) {
    vec tops[LANES];
    UNROLLED (i, LANES) {
        tops[i] = splat(SMALLEST_TOP);
        if (i >= count) continue;
        UNROLLED (v, run / LANES)
            tops[i] = larger(tops[i], (vec)((uvec)load_vec(x + i * run + v * LANES) & INT32_MAX));
    }
    return combine_each(tops, larger);
}

// Writes the low byte of each lane, or its low 16 bits. Of every four of those the even come first,
// as they do when a word of codes is split.
INLINE void store_steps(char *to, uvec x, bool shorts) {
#if defined(__AVX512F__)
    if (shorts)
        _mm256_storeu_si256((void *)to,
                            _mm512_cvtepi32_epi16(_mm512_shuffle_epi32((__m512i)x, 0xD8)));
    else
        _mm_storeu_si128((void *)to, _mm512_cvtepi32_epi8((__m512i)x));
#elif defined(__AVX2__)
    __m256i picks = _mm256_set1_epi64x(shorts ? 0x0D0C050409080100 : 0x0C080400);
    __m256i picked = _mm256_shuffle_epi8((__m256i)x, picks);
    __m128i low = _mm256_castsi256_si128(picked), high = _mm256_extracti128_si256(picked, 1);
    if (shorts)
        _mm_storeu_si128((void *)to, _mm_unpacklo_epi64(low, high));
    else
        _mm_storel_epi64((void *)to, _mm_unpacklo_epi32(low, high));
#else
    if (shorts)
        memcpy(to, (uint16_t[]){x[0], x[2], x[1], x[3]}, 2 * LANES);
    else
        memcpy(to, (uint8_t[]){x[0], x[1], x[2], x[3]}, LANES);
#endif
}

// Writes a run's steps. Gives sums of them in 16 bits, halved as NARROW_BYTES halves its sums.
INLINE vec round_run(const float *x, int run, bool shorts, float factor, Word *record) {
    const float rounder = 0x1.8p23f;  // adding it leaves a whole number in the lowest bits
    uvec sums = {0};
    UNROLLED (v, run / LANES) {
        uvec rounded = (uvec)(load_vec(x + v * LANES) * factor + rounder);
        sums += rounded;
        store_steps((char *)record + v * LANES * (shorts ? 2 : 1), rounded, shorts);
    }
    return (vec)((sums & 0xFFFF) << ((uvec)lane_indices(0) & 2) * 8);
}

// `count` runs, whose records are `stride` apart.
INLINE void round_runs(Variant k, int run, bool shorts, const float *x, int count, Word *records,
                       int64_t stride) {
    vec tops = find_tops(x, run, count), factors = 127 / tops, partial[LANES];
    for (int i = 0; i < LANES; i++)
        partial[i] = i < count
                         ? round_run(x + i * run, run, shorts, factors[i], records + i * stride)
                         : splat(0);
    uvec halves = (uvec)combine_each(partial, add_shorts);
    ivec sums = ((ivec)(halves << 16) >> 16) + ((ivec)halves >> 16);
    int centre = flips_sign(k) ? 0 : centre_of(k);
    vec starts = dot_of(k) == NARROW_BYTES ? (vec)((short_vec)halves * (uint16_t)-centre)
                                           : (vec)(sums * -centre);
    vec scales = tops / 127 + tops * 0;  // an infinity cannot be rounded, and gives NaN
    vec trailers[TRAILER] = {
        [START] = starts,
        [SCALE] = scales * code_unit(k.element),
        [SUM] = scales * __builtin_convertvector(sums, vec),
    };
    for (int i = 0; i < count; i++) {
        Word *trailer = records + i * stride + run / (shorts ? 2 : 4);
        UNROLLED (word, TRAILER) memcpy(trailer + word, (Word *)&trailers[word] + i, sizeof(Word));
    }
}

// x in float32, in the order of the weight's columns, with zeros up to a whole run.
static const float *by_column(const PackedWeight *w, Span x, int64_t inputs) {
    int64_t columns = run_count(w) * run_length(w);
    if (x.dtype == FLOAT32 && inputs == columns && !w->form.order) return (const float *)x.data;
    float *wide = scratch(SCRATCH_OPERANDS, 2 * columns * sizeof(float)), *sorted = wide + columns;
    for (int64_t i = 0; i < columns; i += LANES) store_vec(wide + i, read_at(x, i, inputs));
    if (!w->form.order) return wide;
    for (int64_t i = 0; i < columns; i++)
        sorted[i] = i < w->inputs && w->form.order[i] >= 0 ? wide[w->form.order[i]] : 0;
    return sorted;
}

void round_row(const PackedWeight *w, Span row, int64_t inputs, int64_t index, int64_t rows,
               Word *tile) {
    Variant k = variant_of(w);
    const float *x = by_column(w, row, inputs);
    int64_t runs = run_count(w), stride = rows * record_words(k);
    Word *records = tile + index * record_words(k);
    if (k.element == FP8) {
        for (int64_t i = 0; i < runs; i++)
            memcpy(records + i * stride, x + i * SHORT_RUN, SHORT_RUN * sizeof *x);
        return;
    }
    for (; runs > 0; runs -= LANES, x += LANES * k.run, records += LANES * stride) {
        // clang-format off
#define CASE(n, shorts) \
        if (k.run == n && (dot_of(k) == SHORTS) == shorts) \
            round_runs(k, n, shorts, x, min(runs, LANES), records, stride);
        CASE(16, false) CASE(16, true) CASE(32, false) CASE(32, true)
        // clang-format on
    }
}
