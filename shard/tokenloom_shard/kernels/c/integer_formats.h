// How the integer matmul sees a quantised weight, whatever its format, and what differs between the formats.
//
// A run is 32 inputs, and a chunk is 8 runs. A step is 4 inputs, whose codes are the 4 bytes of a vector's lane. Each
// lane is an output column. A code is an unsigned byte that stands for its distance from the format's centre.
// In GGUF's words, a run is a block, a chunk is a super-block, and the centre is a fixed zero point.
#pragma once
#include "vector.h"

enum {
    STEP_INPUTS = 4,
    RUN_STEPS = RUN / STEP_INPUTS,
    HALF_STEPS = RUN_STEPS / 2,
    CHUNK_RUNS = CHUNK / RUN,
};

// An instruction set that lacks a dot product of four bytes sums a lane's low and high pair of bytes apart, in 16 bits
// each. Such sums may wrap around, so long as they end within range.
#ifndef SUMS_PAIRS
#define SUMS_PAIRS 1
#endif
// Arm's dot product takes no unsigned bytes, so codes of 8 bits stay signed there.
#ifndef SIGNED_CODES
#define SIGNED_CODES 0
#endif

// Whether a chunk has one float scale, under which its runs have integer scales. Otherwise each run has a float scale.
INLINE bool has_super_blocks(int format) { return format == Q4_K || format == Q5_K || format == Q6_K; }

// Whether each run of a super-block also has a minimum, which is taken from its weights.
INLINE bool has_minimums(int format) { return format == Q4_K || format == Q5_K; }

// Whether each half of a run has a scale of its own.
INLINE bool scales_halves(int format) { return format == Q6_K || format == NVFP4; }

// Whether codes take all 8 bits.
INLINE bool is_wide(int format) { return format == INT8 || format == Q8_0 || format == IQ4_NL || format == IQ4_XS; }

// Whether a word's nibbles are in order, so that one step has the even ones of 8 inputs, and the next the odd ones.
INLINE bool alternates(int format) { return format == INT4 || format == MXFP4 || format == NVFP4; }

// Gives the code that stands for 0.
INLINE int centre(int format) {
    if (is_wide(format)) return SIGNED_CODES ? 0 : 128;
    if (has_minimums(format)) return 0;
    if (format == Q4_0) return 8;
    return format == Q6_K ? 32 : 16;
}

// Gives the number of steps in a group, which is summed before anything is scaled. In 16 bits there is room for 16
// products of 127 and 16, or 8 of 127 and 32. For wide codes, `limit_pairs` makes the room.
INLINE int group_steps(int format) {
    const bool would_overflow = SUMS_PAIRS && (is_wide(format) || format == Q5_K);
    return scales_halves(format) || would_overflow ? HALF_STEPS : RUN_STEPS;
}

// Gives the input of a run that a step has in this byte.
INLINE int input_of(int format, int step, int byte) {
    if (alternates(format)) return step / 2 * 2 * STEP_INPUTS + 2 * byte + step % 2;
    return step * STEP_INPUTS + byte;
}

#define FOR_INTEGER_FORMATS(DO) \
    DO(INT4) DO(INT8) DO(MXFP4) DO(NVFP4) DO(Q4_0) DO(Q5_0) DO(Q8_0) DO(IQ4_NL) DO(IQ4_XS) DO(Q4_K) DO(Q5_K) DO(Q6_K)
