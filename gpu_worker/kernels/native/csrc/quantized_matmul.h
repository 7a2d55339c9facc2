// x @ weight.T over quantised weights, for one panel and a tile of rows.
//
// Each row of x is rounded to 8 bits, with a scale for each run of columns. A run's product is then
// an exact sum of integers, which is scaled once and added to a float32 total:
//
//     total += x_scale * scale * sum((code - centre) * x) + x_sum * shift
//
// `centre` is a constant of the form. Taking it off keeps the sum within 16 bits, and costs nothing
// for each weight, since the sum simply starts from -centre * sum(x). `shift` is what a group's own
// zero point or offset adds to each of its weights. Nothing here looks across rows, so neither
// tiles nor threads change a bit of the result.
//
// FP8's values span 18 bits, so they are widened and multiplied with x as it is.
#pragma once

#include "dot.h"
#include "quantized.h"

// What a loop is compiled for.
typedef struct {
    int element, run;
    bool shifts;
} Variant;

INLINE Variant variant_of(const PackedWeight *w) {
    const Form *f = &w->form;
    // These are not worth the time that a second loop would take to compile.
    bool rare = f->group == SHORT_RUN && (f->element == UINT4 || f->element == UINT8);
    return (Variant){f->element, run_length(w), f->zeros || f->offsets || rare};
}

INLINE Dot dot_of(Variant k) { return dot_for(code_bits(k.element)); }

// A step takes one word of x, which is one, two or four columns.
INLINE int step_count(Variant k) {
    return k.run / (k.element == FP8 ? 1 : dot_of(k) == SHORTS ? 2 : 4);
}

// Sums of 4-bit codes fit as they are, which saves an addition where there is a shift anyway.
INLINE int centre_of(Variant k) {
    return k.element == UINT4 && k.shifts ? 0 : middle_code(k.element);
}
INLINE bool flips_sign(Variant k) { return SIGNED_CODES && k.element == UINT8; }

// A tile of x is [runs, rows, record]. A record is a word for each step, and then these.
enum { START, SCALE, SUM, TRAILER };
INLINE int record_words(Variant k) { return step_count(k) + (k.element == FP8 ? 0 : TRAILER); }

#define QUANTIZED_ROWS 48  // of a tile. More would unpack less often, but outgrow the caches.

INLINE int64_t rounded_words_per_row(const PackedWeight *w) {
    return run_count(w) * record_words(variant_of(w));
}

// Writes one row of x into a tile of `rows`, in the form in which the weight's product takes it.
void round_row(const PackedWeight *weight, Span row, int64_t inputs, int64_t index, int64_t rows,
               Word *tile);

// Fills in `sums`, [rows, PANEL], but for the row scales.
void multiply_quantized(const PackedWeight *weight, const char *panel, const Word *tile,
                        int64_t rows, float *sums);
