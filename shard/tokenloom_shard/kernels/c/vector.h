// Vectors and number formats. An instruction set overrides the macros that it has an instruction for.
#pragma once
#include <math.h>
#include <stdbool.h>
#include <string.h>

#include "abi.h"

#ifndef TARGET
#define TARGET
#endif
#define FUNCTION static TARGET
#define INLINE static inline TARGET __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

#define LOG2_E 1.4426950408889634f
#define E4M3_OVER_F16 0x1p8f  // an E4M3 number, over the float16 that has the same sign, exponent and mantissa
#define SIGN_BIT 0x80000000
enum { PANEL = 2 * LANES };  // the columns of a weight that lie together in memory

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef uint32_t bits __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef int16_t signed_shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t octets __attribute__((vector_size(4 * LANES)));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE uint32_t bits_of(float x) { return (union { float f; uint32_t u; }){.f = x}.u; }
INLINE float float_of(uint32_t x) { return (union { float f; uint32_t u; }){.u = x}.f; }

INLINE vec splat(float x) { return (vec)((bits){0} + bits_of(x)); }
INLINE vec choose(bits mask, vec yes, vec no) { return (vec)((mask & (bits)yes) | (~mask & (bits)no)); }
INLINE vec magnitude(vec v) { return (vec)((bits)v & ~SIGN_BIT); }
INLINE vec minus_magnitude(vec v) { return (vec)((bits)v | SIGN_BIT); }
INLINE void store(float *to, vec v) { memcpy(to, &v, sizeof v); }

INLINE vec load(const void *from) {
    vec v;
    memcpy(&v, from, sizeof v);
    return v;
}

// Prefetches into L2 only. L1 can wait for so few lines at once that fetching into it gives about half of
// memory's bandwidth.
INLINE void fetch(const char *address) { __builtin_prefetch(address, 0, 1); }

// The vector at x[i] of an array of `count` floats, with `fill` past its end.
INLINE vec load_or(const float *x, int64_t i, int64_t count, float fill) {
    if (i + LANES <= count) return load(x + i);
    vec v = splat(fill);
    memcpy(&v, x + i, (count - i) * sizeof(float));
    return v;
}

INLINE vec low_bf16(vec v) { return (vec)((bits)v << 16); }
INLINE vec high_bf16(vec v) { return (vec)((bits)v & 0xffff0000); }

// An x86 instruction that adds to c. Given intrinsics, GCC reorders a tile until its sums no longer fit the registers.
#define IN_ORDER(name, a, b, c) \
    ({ __auto_type sum_ = c; __asm__ volatile(name " %2, %1, %0" : "+v"(sum_) : "v"(a), "v"(b)); sum_; })

// Hides where a value came from. Otherwise GCC derives an address for each row and step of a tile, and spills them.
// The cast drops a `const` that GCC 10 would keep.
#define OPAQUE(value) ({ __auto_type held_ = (__typeof__(value))(value); __asm__("" : "+r"(held_)); held_; })

#ifndef PINNED  // the same sum, computed by this point. Otherwise GCC makes all of a tile's products first, and spills.
#define PINNED(v) (v)
#endif
#ifndef FMA
#define FMA(a, b, c) ((a) * (b) + (c))
#endif
#ifndef TILE_FMA  // the same, in a matmul's inner loop
#define TILE_FMA FMA
#endif
#ifndef MAXIMUM  // b if either is NaN
#define MAXIMUM(a, b) choose((bits)((a) > (b)), a, b)
#endif
#ifndef REACHES  // whether any lane is at least that
#define REACHES(v, least) (max_lanes(v) >= (least))
#endif
#ifndef HAS_BF16_PAIRS
#define HAS_BF16_PAIRS 0
#endif
#ifndef DOT_PAIRS  // c + the dot product of each lane's two bfloat16 numbers
#define DOT_PAIRS(a, b, c) FMA(low_bf16(a), low_bf16(b), FMA(high_bf16(a), high_bf16(b), c))
#endif

INLINE float sum_lanes(vec v) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) v[i] += v[i + half];
    return v[0];
}

INLINE float dot(const float *a, const float *b, int64_t count) {
    vec sums = splat(0);
    for (int64_t i = 0; i < count; i += LANES) sums = FMA(load_or(a, i, count, 0), load_or(b, i, count, 0), sums);
    return sum_lanes(sums);
}

INLINE float max_lanes(vec v) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++) v[i] = v[i] > v[i + half] ? v[i] : v[i + half];
    return v[0];
}

// 2^x for x <= 0, to about one unit in the last place. Exactly 1 at 0, and exactly 0 from -127 down. Keeps NaN.
INLINE vec exp2_negative(vec x) {
    const vec rounder = splat(0x1.8p23f + 127);  // adding it leaves round(x) + 127 in the low bits
    x = MAXIMUM(splat(-127), x);
    const vec rounded = x + rounder;
    const vec f = x - (rounded - rounder);
    vec p = splat(1.5403530e-4f);  // a polynomial for 2^f
    p = FMA(p, f, splat(1.3400432e-3f));
    p = FMA(p, f, splat(9.6183567e-3f));
    p = FMA(p, f, splat(5.5503272e-2f));
    p = FMA(p, f, splat(2.4022648e-1f));
    p = FMA(p, f, splat(6.9314721e-1f));
    return FMA(p, f, splat(1)) * (vec)((bits)rounded << 23);
}

// cap * tanh(x / cap)
INLINE vec soft_cap(vec x, float cap) {
    vec e = exp2_negative(minus_magnitude(x) * (2 * LOG2_E / cap));
    return (vec)((bits)(cap * (1 - e) / (1 + e)) | ((bits)x & SIGN_BIT));
}

INLINE uint16_t to_bf16(float x) {
    uint32_t u = bits_of(x);
    return x != x ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
}

#ifndef NARROW_BF16
INLINE void NARROW_BF16(void *to, vec v) {
    for (int i = 0; i < LANES; i++) memcpy((uint16_t *)to + i, &(uint16_t){to_bf16(v[i])}, 2);
}
#endif

// Rounds floats to the pairs that a BF16_PAIRS matmul takes as x, with zeros up to a whole vector. May work in place.
INLINE void to_pairs(float *pairs, const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) NARROW_BF16(pairs + i / 2, load_or(x, i, count, 0));
}

INLINE uint16_t to_f16(float x) {
    uint32_t sign = bits_of(x) >> 16 & 0x8000;
    uint32_t u = bits_of(x) & ~SIGN_BIT;
    if (u >= bits_of(65536)) return sign | (x != x ? 0x7e00 : 0x7c00);
    if (u < bits_of(0x1p-14f)) return sign | (bits_of(float_of(u) + 0.5f) - bits_of(0.5f));  // subnormal
    return sign | (u - (112u << 23) + 0xfff + (u >> 13 & 1)) >> 13;
}

INLINE float from_f16(uint16_t h) {
    const uint32_t shifted = (h & 0x7fffu) << 13;
    const uint32_t wide = (h & 0x7c00) == 0x7c00 ? shifted | 0x7f800000 : bits_of(float_of(shifted) * 0x1p112f);
    return float_of(wide | (h & 0x8000u) << 16);
}

#ifndef WIDEN_F16
INLINE vec WIDEN_F16(const void *from) {
    vec v;
    uint16_t halves[LANES];
    memcpy(halves, from, sizeof halves);
    for (int i = 0; i < LANES; i++) v[i] = from_f16(halves[i]);
    return v;
}
#endif

INLINE bool is_cache_codes(int format) { return format == CACHE_INT8 || format == CACHE_FP8; }

INLINE int64_t element_bytes(int format) { return format == F32 ? 4 : is_cache_codes(format) ? 1 : 2; }

// Steps of k that `count` inputs take.
INLINE int64_t steps(int format, int64_t count) { return format == BF16_PAIRS ? (count + 1) >> 1 : count; }

// Bytes of one panel per step of k. In BF16_PAIRS a step covers two inputs, and x holds them in one float's bits.
// With FP8 a step is a word.
INLINE int64_t step_bytes(int format) {
    if (is_cache_codes(format)) return PANEL;
    return PANEL * (format == BF16 || format == F16 ? 2 : 4);
}

// Where an element lies in panels of this depth. In BF16, columns c and c + LANES share a 32-bit lane, so that a shift
// and a mask widen a whole row of the panel.
INLINE int64_t packed_index(int format, int64_t depth, uint64_t k, uint64_t column) {
    const uint64_t panel = column / PANEL;
    const uint64_t c = column % PANEL;
    if (format == BF16_PAIRS) return ((panel * steps(format, depth) + k / 2) * PANEL + c) * 2 + k % 2;
    return (panel * depth + k) * PANEL + (format == BF16 ? c % LANES * 2 + c / LANES : c);
}

INLINE float read_element(int format, const char *data, int64_t i) {
    if (format == F32) return ((const float *)data)[i];
    uint16_t half;
    memcpy(&half, data + 2 * i, 2);
    return format == F16 ? from_f16(half) : float_of((uint32_t)half << 16);
}

INLINE void write_element(int format, char *data, int64_t i, float x) {
    if (format == F32) ((float *)data)[i] = x;
    else ((uint16_t *)data)[i] = format == F16 ? to_f16(x) : to_bf16(x);
}

#ifndef NARROW_F16
INLINE void NARROW_F16(void *to, vec v) {
    for (int i = 0; i < LANES; i++) memcpy((uint16_t *)to + i, &(uint16_t){to_f16(v[i])}, 2);
}
#endif

// Rounds as `to_bf16` does, into the high half of each lane. The low half is junk.
INLINE bits round_to_high_bf16(vec v) {
    const bits u = (bits)v;
    return (bits)choose((bits)(v != v), splat(NAN), (vec)(u + 0x7fff + (u >> 16 & 1)));
}

// Writes one step of a panel, in F32, BF16 or F16, from as many floats.
INLINE void write_step(int format, char *to, const float *x) {
    if (format == BF16) {
        const bits low = round_to_high_bf16(load(x)) >> 16;
        store((float *)to, (vec)(low | (round_to_high_bf16(load(x + LANES)) & 0xffff0000)));
    } else if (format == F16) {
        NARROW_F16(to, load(x));
        NARROW_F16(to + 2 * LANES, load(x + LANES));
    } else {
        memcpy(to, x, PANEL * sizeof(float));
    }
}
