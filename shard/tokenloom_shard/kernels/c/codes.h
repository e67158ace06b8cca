// Quantised weights, laid out as `codes.py` says. A row of x is rounded to 16-bit integers with a scale for each block,
// which loses less than bf16 does, so that a block is summed by integer dot products.
#pragma once
#include "vector.h"

enum { RUN = 32, HALF_RUN = RUN / 2 };

INLINE bool is_coded(int format) { return format == CODES4 || format == CODES8; }
INLINE int64_t code_bits(int format) { return format == CODES4 ? 4 : 8; }

#ifndef DOT_SHORTS
INLINE ints DOT_SHORTS(ints a, ints b, ints c) {
    return c + ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

// Writes each block's scale and then its pairs, of which the ith of a run is inputs i and i + 16.
INLINE void to_shorts(float *to, const float *x, const packed_weight *w) {
    float gathered[w->block];
    for (int64_t start = 0; start < w->depth; start += w->block) {
        for (int64_t i = 0; w->order && i < w->block; i++) gathered[i] = x[w->order[start + i]];
        const float *from = w->order ? gathered : x + start;
        vec peaks = splat(1e-30f), broken = splat(0);
        for (int64_t i = 0; i < w->block; i += LANES) {
            peaks = MAXIMUM(peaks, (vec)((bits)load(from + i) & 0x7fffffff));
            broken = FMA(load(from + i), splat(0), broken);  // NaN unless all are finite
        }
        const float peak = max_lanes(peaks), factor = INT16_MAX / peak;
        *to++ = peak / INT16_MAX + sum_lanes(broken);
        for (int64_t run = 0; run < w->block; run += RUN)
            for (int64_t i = run; i < run + HALF_RUN; i += LANES, to += LANES) {
                const vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
                bits low = (bits)FMA(load(from + i), splat(factor), rounder);
                bits high = (bits)FMA(load(from + i + HALF_RUN), splat(factor), rounder);
                store(to, (vec)((low & 0xffff) | high << 16));
            }
    }
}

// One weight, of the column whose first word is at `words`.
INLINE float read_code(const packed_weight *w, const uint32_t *words, uint64_t k) {
    const uint64_t size = code_bits(w->format), shift = __builtin_ctzll(w->block), bit = k % HALF_RUN * size;
    words += (k >> shift) * (1 + w->block * size / 32) * PANEL;
    const uint32_t word = words[(1 + (k & (w->block - 1)) / RUN * size + bit / 16) * PANEL];
    const int32_t code = word >> (k / HALF_RUN % 2 * 16 + bit % 16) & ((1 << size) - 1);
    return (code - (int32_t)(*words & 255)) * float_of(*words & ~255);
}
