// Keys and values in 8 bits, rounded as `reference/cache_codes.py` says. A panel has a byte for each column and step,
// in plain order, and is widened exactly to float32. So x stays in float32, even where 16 bits would take BF16_PAIRS.
#pragma once
#include "vector.h"

#define LEAST_PEAK 1e-30f
#define LARGEST_INT8 127.0f
#define LARGEST_E4M3 448.0f

#ifndef BYTES_TO_INTS  // a vector's worth of bytes, with their signs extended
INLINE ints BYTES_TO_INTS(const void *from) {
    int8_t __attribute__((vector_size(LANES))) narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, ints);
}
#endif

#ifndef BYTES_TO_SHORTS  // the same
INLINE signed_shorts BYTES_TO_SHORTS(const void *from) {
    int8_t __attribute__((vector_size(2 * LANES))) narrow;
    memcpy(&narrow, from, sizeof narrow);
    return __builtin_convertvector(narrow, signed_shorts);
}
#endif

// Gives the first or the second half of one step of a panel.
INLINE vec widen_cache_codes(int format, const char *step, int half) {
    if (format == CACHE_INT8) return __builtin_convertvector((ints)BYTES_TO_INTS(step + half * LANES), vec);
    const shorts f16 = (shorts)BYTES_TO_SHORTS(step) << 7 & 0xbf80;
    return (vec)WIDEN_F16((const char *)&f16 + half * 2 * LANES);
}

// Adding this to a float leaves the nearest integer in its low bits.
INLINE bits round_to_low_bits(vec v) { return (bits)(v + 0x1.8p23f); }

// Gives the nearest E4M3 numbers in the low bytes. Ties go to the even one.
INLINE bits to_e4m3(vec v) {
    const bits size = (bits)magnitude(v);
    const bits normal = (size - (120u << 23) + 0x7ffff + (size >> 20 & 1)) >> 20;
    const bits subnormal = round_to_low_bits(magnitude(v) * 0x1p9f);
    const bits code = (bits)choose((bits)(magnitude(v) < 0x1p-6f), (vec)subnormal, (vec)normal);
    return (code & 0x7f) | ((bits)v >> 24 & 0x80);
}

// Rounds x to codes, and gives the factor that turns them back once widened. That is NaN unless all of x is finite.
// `codes` needs room for whole vectors, and gets zeros past `count`.
INLINE float to_cache_codes(int format, uint8_t *codes, const float *x, int64_t count) {
    vec peaks = splat(LEAST_PEAK);
    vec broken = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
        const vec v = load_or(x, i, count, 0);
        peaks = MAXIMUM(peaks, magnitude(v));
        broken += v * 0;
    }
    const float scale = max_lanes(peaks) * (format == CACHE_INT8 ? 1 / LARGEST_INT8 : 1 / LARGEST_E4M3);
    for (int64_t i = 0; i < count; i += LANES) {
        typedef uint8_t bytes __attribute__((vector_size(LANES)));
        const vec v = load_or(x, i, count, 0) / scale;
        const bytes narrow = __builtin_convertvector(format == CACHE_INT8 ? round_to_low_bits(v) : to_e4m3(v), bytes);
        memcpy(codes + i, &narrow, sizeof narrow);
    }
    return (format == CACHE_INT8 ? scale : scale * E4M3_OVER_F16) + sum_lanes(broken);
}

// Gives the sum and the difference of each two lanes that are `distance` apart.
INLINE vec mix_lanes(vec v, int distance) {
    vec partners, signs;
    UNROLL for (int i = 0; i < LANES; i++) {
        partners[i] = v[i ^ distance];
        signs[i] = i & distance ? -1 : 1;
    }
    return FMA(v, signs, partners);
}

// Applies the Hadamard rotation to a query or a key, in place.
FUNCTION __attribute__((noinline)) void spread_outliers(float *head, int64_t dim) {
    const int64_t block = dim & -dim;
    const float factor = 1 / sqrt(block);
    const int64_t count = ceil_div(dim, LANES);
    vec parts[count];
    for (int64_t i = 0; i < count; i++) {
        vec v = load_or(head, i * LANES, dim, 0) * factor;
        if (block > 1) v = mix_lanes(v, 1);
        if (block > 2) v = mix_lanes(v, 2);
        if (LANES > 4 && block > 4) v = mix_lanes(v, 4 % LANES);
        if (LANES > 8 && block > 8) v = mix_lanes(v, 8 % LANES);
        parts[i] = v;
    }
    for (int64_t distance = 1; distance * LANES < block; distance *= 2)
        for (int64_t first = 0; first < count; first += 2 * distance)
            for (int64_t i = first; i < first + distance; i++) {
                const vec low = parts[i];
                const vec high = parts[i + distance];
                parts[i] = low + high;
                parts[i + distance] = low - high;
            }
    memcpy(head, parts, dim * sizeof(float));
}
