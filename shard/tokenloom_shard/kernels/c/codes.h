// Quantised weights, laid out as `codes.py` says. A row of x is rounded to 16-bit integers with a scale for each block,
// which loses less than bf16 does, so that a block is summed by integer dot products.
#pragma once
#include "vector.h"

enum { RUN = 32, HALF_RUN = RUN / 2 };
#define ZERO_POINT_MASK 255u  // of a block's first word, whose other bits are its scale

INLINE bool is_coded(int format) { return format == CODES4 || format == CODES8; }
INLINE int64_t code_bits(int format) { return format == CODES4 ? 4 : 8; }

#ifndef DOT_SHORTS  // c + the dot product of each lane's two 16-bit integers
INLINE ints DOT_SHORTS(ints a, ints b, ints c) {
    return c + ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

// Writes each block's scale and then its pairs, of which the ith of a run is inputs i and i + 16.
INLINE void to_shorts(float *to, const float *x, const packed_weight *w) {
    float gathered[w->block];
    for (int64_t start = 0; start < w->depth; start += w->block) {
        if (w->order)
            for (int64_t i = 0; i < w->block; i++) gathered[i] = x[w->order[start + i]];
        const float *from = w->order ? gathered : x + start;
        vec peaks = splat(1e-30f);
        vec broken = splat(0);
        for (int64_t i = 0; i < w->block; i += LANES) {
            peaks = MAXIMUM(peaks, magnitude(load(from + i)));
            broken = FMA(load(from + i), splat(0), broken);  // NaN unless all are finite
        }
        const float peak = max_lanes(peaks);
        const float factor = INT16_MAX / peak;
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

// Decodes input k's weight, of the column whose first word is at `words`.
INLINE float read_code(const packed_weight *w, const uint32_t *words, uint64_t k) {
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
