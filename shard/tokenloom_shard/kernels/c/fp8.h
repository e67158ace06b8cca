// Weights in FP8, laid out as `kernels/codes` says.
//
// FP8 is widened to float32 by moving its bits. Its panels go by halves of words: see `lay_out_codes`. The quickest way
// leaves E4M3's subnormal numbers subnormal, which some CPUs take a hundred times as long to multiply, so those go by
// way of float16. Each way leaves the weights too small by a power of two, and x is scaled so that the sums are equal.
#pragma once
#include "vector.h"

#define FP8_SUM_UNIT 0x1p24f  // of a block's sum, which leaves x a wide range either way
#define E4M3_OVER_F32 0x1p120f  // as E4M3_OVER_F16

#ifndef HAS_QUICK_SUBNORMALS
#define HAS_QUICK_SUBNORMALS false
#endif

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
        for (int64_t k = 0; k < w->depth; k++) to[k] = w->order[k] < 0 ? 0 : x[w->order[k]] * factor;
    else
        for (int64_t k = 0; k < w->depth; k++) to[k] = x[k] * factor;
}

// Decodes input k's weight, of the column whose halves of words start here.
INLINE float read_fp8(const packed_weight *w, const uint16_t *halves, uint64_t k) {
    const uint16_t *head = halves + k / w->block * (2 + w->block / 2) * PANEL;
    const uint8_t code = head[(2 + k % w->block / 2) * PANEL] >> k % 2 * 8;
    const float scale = float_of(*head | (uint32_t)head[PANEL] << 16);
    return from_f16((code & 0x80) << 8 | (code & 0x7f) << 7) * E4M3_OVER_F16 * scale;
}
