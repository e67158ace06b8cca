// Quantised weights, laid out as `codes.py` says. For integers and FP4, a row of x is rounded to 16-bit integers with a
// scale for each block, which loses less than bf16 does, so that a block is summed by integer dot products.
//
// FP8 is widened to float32 by moving its bits. Its panels go by halves of words: see `lay_out_codes`. The quickest way
// leaves E4M3's subnormal numbers subnormal, which some CPUs take a hundred times as long to multiply, so those go by
// way of float16. Each way leaves the weights too small by a power of two, and x is scaled so that the sums are equal.
#pragma once
#include "vector.h"

enum { RUN = 32, HALF_RUN = RUN / 2, BUNDLE_BLOCKS = 4, WORD_NIBBLES = 8 };
#define ZERO_POINT_MASK 255u  // of a block's first word, whose other bits are its scale
#define FP4_UNIT 0.5f         // of the table, which holds integers
#define FP8_SUM_UNIT 0x1p24f  // of a block's sum, which leaves x a wide range either way
// An E4M3 number, over the float16 or the float32 that has the same sign, exponent and mantissa.
#define E4M3_OVER_F16 0x1p8f
#define E4M3_OVER_F32 0x1p120f

#ifndef HAS_QUICK_SUBNORMALS
#define HAS_QUICK_SUBNORMALS false
#endif

// Every 16 bytes of a vector need a copy of their own.
#define FP4_VALUES 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
static const int8_t FP4_TABLE[] = {FP4_VALUES, FP4_VALUES, FP4_VALUES, FP4_VALUES};

INLINE bool is_integers(int format) { return format == CODES4 || format == CODES8; }
INLINE bool is_fp4(int format) { return format == MXFP4 || format == NVFP4; }
INLINE bool is_coded(int format) { return is_integers(format) || is_fp4(format) || format == FP8; }
INLINE int64_t code_bits(int format) { return format == CODES4 ? 4 : 8; }  // of integers
INLINE int64_t fp4_block(int format) { return format == MXFP4 ? 32 : 16; }

#ifndef LOOK_UP  // each byte's entry, among the table's first 16. Inlined, this is slow to compile.
FUNCTION __attribute__((noinline)) octets LOOK_UP(octets table, octets indices) {
    octets found;
    for (int i = 0; i < 4 * LANES; i++) found[i] = table[indices[i]];
    return found;
}
#endif

#ifndef LOW_BYTES  // the low byte of each 16-bit integer, with its sign extended
#define LOW_BYTES(v) ((signed_shorts)((shorts)(v) << 8) >> 8)
#endif

#ifndef DOT_SHORTS  // c + the dot product of each lane's two 16-bit integers
INLINE ints DOT_SHORTS(ints a, ints b, ints c) {
    return c + ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

// Gives the values of the low or the high nibbles of some FP4 codes, a byte each.
INLINE signed_shorts look_up_fp4(vec words, int nibble) {
    return (signed_shorts)LOOK_UP((octets)load(FP4_TABLE), (octets)((shorts)words >> 4 * nibble) & 15);
}

// Widens the low or the high byte of each 16 bits. Each word then has the weights of its inputs i and i + 4, where i is
// 2 * byte + nibble.
INLINE ints widen_fp4(signed_shorts values, int byte) { return byte ? (ints)(values >> 8) : (ints)LOW_BYTES(values); }

// Gives the scales of a bundle's block, from the bundle's first words.
INLINE vec fp4_scales(int format, vec heads, int block) {
    if (format == MXFP4) return (vec)((bits)heads >> 8 * block << 23 & 0x7f800000);
    return (vec)((bits)((ints)((bits)heads << (24 - 8 * block)) >> 4) & 0x87f00000) * E4M3_OVER_F32;
}

// Turns the low or the high byte of each 16 bits from E4M3 into BF16 or F16, which makes a step of such a panel.
INLINE shorts widen_fp8(int format, vec pairs, int byte) {
    const signed_shorts high = (signed_shorts)(byte ? (shorts)pairs : (shorts)pairs << 8);
    return format == BF16 ? (shorts)(high >> 4) & 0x87f0 : (shorts)(high >> 1) & 0xbf80;
}

// Gives the scales of a block of FP8, for the first or the second vector of that panel's step.
INLINE vec fp8_scales(int format, const char *head, int nth) {
    if (format == BF16) {
        const bits low = (bits)load(head), high = (bits)load(head + sizeof(vec));
        return (vec)(nth ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16);
    }
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    halves low, high;
    memcpy(&low, head + nth * sizeof low, sizeof low);
    memcpy(&high, head + sizeof(vec) + nth * sizeof high, sizeof high);
    return (vec)(__builtin_convertvector(low, bits) | __builtin_convertvector(high, bits) << 16);
}

// Writes a row of x as FP8 takes it.
INLINE void scale_for_fp8(float *restrict to, const float *x, const packed_weight *w) {
    const float factor = (HAS_QUICK_SUBNORMALS ? E4M3_OVER_F32 : E4M3_OVER_F16) / FP8_SUM_UNIT;
    if (w->order)
        for (int64_t k = 0; k < w->depth; k++) to[k] = x[w->order[k]] * factor;
    else
        for (int64_t k = 0; k < w->depth; k++) to[k] = x[k] * factor;
}

// Gives the code of a run of FP4 that `widen_fp4` puts where a run of integers has code i.
INLINE int64_t fp4_place(int64_t i) { return i % HALF_RUN / 4 * WORD_NIBBLES + i / HALF_RUN * 4 + i % 4; }

// Writes each block's scale and then its pairs, of which the ith of a run is for the integer codes i and i + 16.
// NVFP4's blocks are half a run, so two of them share a scale here.
INLINE void to_shorts(float *to, const float *x, const packed_weight *w) {
    const int64_t block = max(RUN, w->block);
    float gathered[block], paired[RUN];
    for (int64_t start = 0; start < w->depth; start += block) {
        if (w->order)
            for (int64_t i = 0; i < block; i++) gathered[i] = x[w->order[start + i]];
        const float *from = w->order ? gathered : x + start;
        if (is_fp4(w->format)) {
            UNROLL for (int i = 0; i < RUN; i += 4) memcpy(paired + i, from + fp4_place(i), 4 * sizeof(float));
            from = paired;
        }
        vec peaks = splat(1e-30f);
        vec broken = splat(0);
        for (int64_t i = 0; i < block; i += LANES) {
            peaks = MAXIMUM(peaks, magnitude(load(from + i)));
            broken = FMA(load(from + i), splat(0), broken);  // NaN unless all are finite
        }
        const float peak = max_lanes(peaks);
        const float factor = INT16_MAX / peak;
        *to++ = peak / INT16_MAX + sum_lanes(broken);
        for (int64_t run = 0; run < block; run += RUN)
            for (int64_t i = run; i < run + HALF_RUN; i += LANES, to += LANES) {
                const vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
                bits low = (bits)FMA(load(from + i), splat(factor), rounder);
                bits high = (bits)FMA(load(from + i + HALF_RUN), splat(factor), rounder);
                store(to, (vec)((low & 0xffff) | high << 16));
            }
    }
}

INLINE float read_integer(const packed_weight *w, const uint32_t *words, uint64_t k) {
    const uint64_t size = code_bits(w->format);
    const uint64_t block = k >> __builtin_ctzll(w->block);  // a block's length is a power of two
    const uint64_t run = (k & (w->block - 1)) / RUN;
    const uint64_t half = k / HALF_RUN % 2;
    const uint64_t bit = k % HALF_RUN * size;  // among that half of each of the run's words
    const uint32_t *head = words + block * (1 + w->block * size / 32) * PANEL;
    const uint32_t word = head[(1 + run * size + bit / 16) * PANEL];
    const int32_t code = word >> (half * 16 + bit % 16) & ((1 << size) - 1);
    return (code - (int32_t)(*head & ZERO_POINT_MASK)) * float_of(*head & ~ZERO_POINT_MASK);
}

INLINE float read_fp4(const packed_weight *w, const uint32_t *words, uint64_t k) {
    const uint64_t bundle = BUNDLE_BLOCKS * w->block;
    const uint32_t *head = words + (1 + k / bundle * (1 + bundle / WORD_NIBBLES)) * PANEL;
    const uint32_t word = head[(1 + k % bundle / WORD_NIBBLES) * PANEL];
    const float scale = fp4_scales(w->format, splat(float_of(*head)), k % bundle / w->block)[0];
    return FP4_TABLE[word >> k % WORD_NIBBLES * 4 & 15] * FP4_UNIT * (scale * float_of(*words));
}

INLINE float read_fp8(const packed_weight *w, const uint16_t *halves, uint64_t k) {
    const uint16_t *head = halves + k / w->block * (2 + w->block / 2) * PANEL;
    const uint8_t code = head[(2 + k % w->block / 2) * PANEL] >> k % 2 * 8;
    const float scale = float_of(*head | (uint32_t)head[PANEL] << 16);
    return from_f16((code & 0x80) << 8 | (code & 0x7f) << 7) * E4M3_OVER_F16 * scale;
}

// Decodes input k's weight, of one of a panel's columns.
INLINE float read_code(const packed_weight *w, const char *panel, int64_t column, uint64_t k) {
    if (w->format == FP8) return read_fp8(w, (const uint16_t *)panel + column, k);
    if (is_fp4(w->format)) return read_fp4(w, (const uint32_t *)panel + column, k);
    return read_integer(w, (const uint32_t *)panel + column, k);
}
