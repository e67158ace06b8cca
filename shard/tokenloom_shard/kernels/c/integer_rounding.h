// Rounds a row of x to 8-bit integers. A row is rounded once, by itself, and every tile reads that.
#pragma once
#include "integer_formats.h"

// Every array here ends in the run, so that the compiler can give each run a lane.
#define EACH_RUN _Pragma("GCC unroll 1") for (int run = 0; run < CHUNK_RUNS; run++)

// A chunk of a row. An input is about its code, times its run's scale, and times any multiplier.
typedef struct {
    float scales[CHUNK_RUNS];
    float sums[CHUNK_RUNS];  // of a run's codes, times their multipliers
    uint32_t codes[RUN_STEPS][CHUNK_RUNS];
    uint32_t starts[2][CHUNK_RUNS];       // by group: what its sum starts from, which takes the centre off its codes
    uint32_t multipliers[2][CHUNK_RUNS];  // by group: see `limit_pairs`
} rounded_chunk;
_Static_assert(sizeof(rounded_chunk) == ROUNDED_CHUNK_BYTES, "abi.h gives the size");

#define ROUNDER 0x1.8p23f         // adding it leaves the nearest integer in the low bits
#define LEAST_SPACING 1e-30f      // so that zeros are not divided by zero
#define WIDEST_SPACING 1022.998f  // in a run's units: just under the highest multiplier
enum {
    HIGHEST_CODE = 127,
    MOST_PAIRED_TOTAL = 251,  // which rounding 8 inputs can take to 255
};

typedef float chunk_inputs[RUN_STEPS][STEP_INPUTS][CHUNK_RUNS];

// What to multiply inputs by to get their codes, and what to multiply codes by to bring them to their run's scale.
// Both go by half of a run, and by pair of bytes in a step.
typedef struct {
    float factors[2][2][CHUNK_RUNS];
    float multipliers[2][2][CHUNK_RUNS];
} rounding;

INLINE float larger(float a, float b) { return a > b ? a : b; }
INLINE bool has_multipliers(int format) { return SUMS_PAIRS && is_wide(format); }

// Scales each run, or the whole of a super-block, so that its largest input has the highest code.
INLINE void limit_peaks(int format, rounding *r, float *restrict scales, const chunk_inputs x) {
    float peaks[CHUNK_RUNS] = {0};
    for (int step = 0; step < RUN_STEPS; step++)
        UNROLL for (int byte = 0; byte < STEP_INPUTS; byte++)
            EACH_RUN peaks[run] = larger(peaks[run], fabsf(x[step][byte][run]));
    if (has_super_blocks(format)) {
        float peak = 0;
        EACH_RUN peak = larger(peak, peaks[run]);
        EACH_RUN peaks[run] = peak;
    }
    EACH_RUN {
        scales[run] = peaks[run] / HIGHEST_CODE;
        const float factor = 1 / (scales[run] + LEAST_SPACING);
        UNROLL for (int i = 0; i < 4; i++) {
            r->factors[i / 2][i % 2][run] = factor;
            r->multipliers[i / 2][i % 2][run] = 1;
        }
    }
}

// Scales each 8 inputs that share a 16-bit sum, so that no wide codes can overflow it. Their codes' magnitudes add up
// to at most 255, and a pair's codes to at most 128, beyond which x86's instruction would saturate. Each 8 get an
// integer multiplier, which the instruction that widens their sum applies for nothing. So an outlier coarsens 7 other
// inputs, and not 31.
INLINE void limit_pairs(rounding *r, float *restrict scales, const chunk_inputs x) {
    float spacings[2][2][CHUNK_RUNS];
    float widest[CHUNK_RUNS] = {0};
    for (int half = 0; half < 2; half++)
        for (int pair = 0; pair < 2; pair++)
            EACH_RUN {
                float total = 0, peak = 0;
                UNROLL for (int step = 0; step < HALF_STEPS; step++) {
                    const float a = x[half * HALF_STEPS + step][2 * pair][run];
                    const float b = x[half * HALF_STEPS + step][2 * pair + 1][run];
                    total += fabsf(a) + fabsf(b);
                    peak = larger(larger(peak, fabsf(a + b)), larger(fabsf(a), fabsf(b)));
                }
                spacings[half][pair][run] = larger(total * (1.f / MOST_PAIRED_TOTAL), peak * (1.f / HIGHEST_CODE));
                widest[run] = larger(widest[run], spacings[half][pair][run]);
            }
    EACH_RUN {
        scales[run] = widest[run] * (1 / WIDEST_SPACING);
        const float per_unit = 1 / (scales[run] + LEAST_SPACING);
        UNROLL for (int i = 0; i < 4; i++) {
            const float multiplier = spacings[i / 2][i % 2][run] * per_unit + 0.501f + ROUNDER - ROUNDER;  // rounded up
            r->multipliers[i / 2][i % 2][run] = multiplier;
            r->factors[i / 2][i % 2][run] = per_unit / multiplier;
        }
    }
}

INLINE uint32_t nearest_integer(float x) { return bits_of(x + ROUNDER) - bits_of(ROUNDER); }
INLINE uint32_t join_shorts(uint32_t low, uint32_t high) { return (low & 0xffff) | high << 16; }

// Gives what a group's sum starts from, if these are the sums of the codes in its low and high pairs.
INLINE uint32_t start_of(int format, uint32_t low, uint32_t high) {
    return SUMS_PAIRS ? join_shorts(-centre(format) * low, -centre(format) * high) : -centre(format) * (low + high);
}

INLINE void round_chunk(int format, rounded_chunk *restrict to, const chunk_inputs x) {
    rounding r;
    if (has_multipliers(format)) limit_pairs(&r, to->scales, x);
    else limit_peaks(format, &r, to->scales, x);

    uint32_t sums[2][2][CHUNK_RUNS] = {0};
    float broken[CHUNK_RUNS] = {0};  // NaN unless all inputs are finite
    for (int step = 0; step < RUN_STEPS; step++)
        EACH_RUN {
            uint32_t word = 0;
            UNROLL for (int byte = 0; byte < STEP_INPUTS; byte++) {
                const float input = x[step][byte][run];
                const uint32_t code = nearest_integer(input * r.factors[step / HALF_STEPS][byte / 2][run]);
                word |= (code & 255) << 8 * byte;
                sums[step / HALF_STEPS][byte / 2][run] += code;
                broken[run] += input * 0;
            }
            to->codes[step][run] = word;
        }

    EACH_RUN {
        float sum = 0;
        UNROLL for (int i = 0; i < 4; i++) sum += (int32_t)sums[i / 2][i % 2][run] * r.multipliers[i / 2][i % 2][run];
        to->scales[run] += broken[run];
        to->sums[run] = sum;
        UNROLL for (int half = 0; half < 2; half++) {
            to->starts[half][run] = start_of(format, sums[half][0][run], sums[half][1][run]);
            to->multipliers[half][run] = join_shorts(nearest_integer(r.multipliers[half][0][run]),
                                                     nearest_integer(r.multipliers[half][1][run]));
        }
        const uint32_t low = sums[0][0][run] + sums[1][0][run], high = sums[0][1][run] + sums[1][1][run];
        if (group_steps(format) == RUN_STEPS) to->starts[0][run] = start_of(format, low, high);
    }
    if (has_super_blocks(format)) EACH_RUN to->scales[0] += broken[run];
}

// Gives the inputs of the chunk that starts at code `first`. Unless they lie whole in x, they are put in `gathered`.
INLINE const float *find_inputs(const float *x, const packed_weight *w, int64_t first, float *gathered) {
    if (!w->order && first + CHUNK <= w->depth) return x + first;
    for (int64_t k = first; k < first + CHUNK; k++) {
        const int64_t input = k >= w->depth ? -1 : w->order ? w->order[k] : k;
        gathered[k - first] = input < 0 ? 0 : x[input];
    }
    return gathered;
}

INLINE void round_inputs(int format, rounded_chunk *to, const float *x, const packed_weight *w) {
    for (int64_t first = 0; first < w->depth; first += CHUNK) {
        float gathered[CHUNK];
        const float *inputs = find_inputs(x, w, first, gathered);
        _Alignas(CACHE_LINE) chunk_inputs by_run;
        EACH_RUN
            UNROLL for (int step = 0; step < RUN_STEPS; step++)
                UNROLL for (int byte = 0; byte < STEP_INPUTS; byte++) {
                    const float input = inputs[run * RUN + input_of(format, step, byte)];
                    by_run[step][byte][run] = float_of(OPAQUE(bits_of(input)));  // GCC's shuffles would be slower
                }
        round_chunk(format, to++, by_run);
    }
}
