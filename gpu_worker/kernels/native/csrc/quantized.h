// The layout of quantised weights. `kernels/quantized.py` says what they mean.
//
// They are cut into the panels of `matmul.h`, so each output has a lane, and a product reads a
// panel once from start to end. A panel is a sequence of *runs* of 16 or 32 columns:
//
//     [super scales][super offsets]   only where a super-block begins
//     [scales][zeros][offsets]        only where a group begins
//     [codes]
//
// Each of the first five has an element for every output, in the type that the checkpoint gave it.
// Codes take exactly their bits, in *words*: a word is a vector with a byte for each of four
// neighbouring columns in every lane, which is what an integer dot product takes.
#pragma once

#include "matmul.h"

#define SUPER_BLOCK 256
#define SHORT_RUN 16
#define MAX_RUN 32
#define EVERY_BYTE 0x01010101u

INLINE int code_bits(int64_t element) {
    return element == UINT4 || element == FP4 ? 4 : element == UINT5 ? 5 : element == UINT6 ? 6 : 8;
}

// A run has one scale. 32 products with codes of 6 bits would overflow a sum of 16 bits.
INLINE int run_length(const PackedWeight *w) {
    const Form *f = &w->form;
    return f->group == SHORT_RUN || f->element == UINT6 || f->element == FP8 ? SHORT_RUN : MAX_RUN;
}

INLINE int64_t run_count(const PackedWeight *w) {
    return run_length(w) == MAX_RUN ? ceil_div(w->inputs, MAX_RUN) : ceil_div(w->inputs, SHORT_RUN);
}
INLINE int run_bytes(int64_t element, int run) { return run * code_bits(element) / 8 * PANEL; }

INLINE int64_t quantized_panel_bytes(const PackedWeight *w) {
    const Form *f = &w->form;
    int64_t kinds = 1 + f->offsets;
    int64_t group = kinds * element_size(f->scale_dtype) + f->zeros;
    int64_t super_block = f->super_blocks * kinds * element_size(FLOAT16);
    return run_count(w) * run_bytes(f->element, run_length(w)) +
           PANEL * (ceil_div(w->inputs, f->group) * group +
                    ceil_div(w->inputs, SUPER_BLOCK) * super_block);
}

INLINE char *quantized_panel(const PackedWeight *w, int64_t panel) {
    return (char *)w->panels + panel * quantized_panel_bytes(w);
}

// FP4 is multiplied as twice its value, a whole number. FP8 is widened to 1/256 of its value.
INLINE float code_unit(int64_t element) { return element == FP4 ? 0.5f : element == FP8 ? 256 : 1; }

// What stands for 0 among unpacked codes, unless groups have zero points or offsets.
INLINE int middle_code(int64_t element) {
    return element == FP8 ? 0 : element == FP4 ? 12 : 1 << (code_bits(element) - 1);
}

// ---- Codes. Those of a run's first few *quads* of columns lie in the low bits of a word each. The
// other quads' bits are laid end to end in what that leaves at the top of each byte.

typedef struct {
    int in_code, in_byte;  // the lowest bit, in either place
    uint32_t mask;         // for bit 0 up, in every byte. 0 if the word has none of the quad's bits
} Piece;

INLINE Piece piece_of(int bits, int run, int quad, int word) {
    int words = run * bits / 32, spare = 8 - bits;
    if (quad < words) return (Piece){0, 0, quad == word ? ((1 << bits) - 1) * EVERY_BYTE : 0};
    int code = (quad - words) * bits, top = word * spare;
    int first = max(code, top), end = min(code + bits, top + spare);
    if (first >= end) return (Piece){0};
    return (Piece){first - code, bits + first - top, ((1 << (end - first)) - 1) * EVERY_BYTE};
}

INLINE uvec shift_up(uvec x, int bits) { return bits < 0 ? x >> -bits : x << bits; }

// For each output of a panel's vector v, the codes of four columns, each in a byte.
INLINE uvec unpack_quad(const char *codes, int64_t element, int run, int quad, int v) {
    const int bits = code_bits(element);
    uvec bytes = {0};
    UNROLLED (word, run * bits / 32) {
        Piece piece = piece_of(bits, run, quad, word);
        uvec stored = (uvec)load_vec(codes + (word * PANEL_VECTORS + v) * sizeof(vec));
        bytes |= shift_up(stored, piece.in_code - piece.in_byte) & piece.mask << piece.in_code;
    }
    static const uint8_t doubled_plus_12[] = {12, 13, 14, 15, 16, 18, 20, 24,
                                              12, 11, 10, 9,  8,  6,  4,  0};
    return element == FP4 ? look_up_bytes(doubled_plus_12, bytes) : bytes;
}

// FP8 is [pairs of columns, PANEL, 2] instead. Shifted into place, a code is a float16 whose
// exponent is 8 too low. The codes for NaN would come out as numbers, so the row scales hold them.
INLINE vec widen_fp8(const char *codes, int column, int v) {
    typedef int16_t signed_hvec __attribute__((vector_size(sizeof(hvec))));
    hvec pairs;
    memcpy(&pairs, codes + (column / 2 * PANEL_VECTORS + v) * sizeof pairs, sizeof pairs);
    return from_float16((hvec)((signed_hvec)(column % 2 ? pairs : pairs << 8) >> 1) & 0xBF80);
}

// ---- Reading a panel, run by run.

typedef struct {
    const char *at;
    int64_t column, next_group;
    vec super_scales[PANEL_VECTORS], super_offsets[PANEL_VECTORS];
    // The present group's. Each is 0 if the form has none.
    vec scales[PANEL_VECTORS], zeros[PANEL_VECTORS], offsets[PANEL_VECTORS];
} Reader;

INLINE Reader open_panel(const char *panel) { return (Reader){.at = panel}; }

INLINE void read_outputs(Reader *r, int64_t dtype, vec to[PANEL_VECTORS]) {
    UNROLLED (v, PANEL_VECTORS)
        to[v] = dtype == INT8 ? __builtin_convertvector(load_int8(r->at + v * LANES), vec)
                              : read_at((Span){(char *)r->at, dtype}, v * LANES, PANEL);
    r->at += PANEL * element_size(dtype);
}

INLINE void read_group(Reader *r, const Form *form) {
    if (form->super_blocks && r->column % SUPER_BLOCK == 0) {
        read_outputs(r, FLOAT16, r->super_scales);
        if (form->offsets) read_outputs(r, FLOAT16, r->super_offsets);
    }
    read_outputs(r, form->scale_dtype, r->scales);
    if (form->zeros) {
        read_outputs(r, INT8, r->zeros);  // stored less 128
        UNROLLED (v, PANEL_VECTORS) r->zeros[v] += 128;
    }
    if (form->offsets) read_outputs(r, form->scale_dtype, r->offsets);
    if (form->super_blocks) {
        UNROLLED (v, PANEL_VECTORS) {
            r->scales[v] *= r->super_scales[v];
            if (form->offsets) r->offsets[v] *= r->super_offsets[v];
        }
    }
    r->next_group += form->group;
}

// Moves on by a run, and gives its codes.
INLINE const char *next_run(Reader *r, const Form *form, int64_t element, int run) {
    if (form->group == run || r->column == r->next_group) read_group(r, form);
    const char *codes = r->at;
    r->at += run_bytes(element, run);
    r->column += run;
    return codes;
}

// The zero point of vector v, in the present group.
INLINE vec zero_points(const Reader *r, const Form *form, int64_t element, int v) {
    return form->zeros ? r->zeros[v] : splat(form->offsets ? 0 : middle_code(element));
}
