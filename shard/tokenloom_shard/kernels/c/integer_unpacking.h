// Reads each stored format, as `kernels/codes` lays it out, into the one form that the integer matmul takes.
// Everything here is for one vector of columns, which is half of a panel.
#pragma once
#include "integer_formats.h"

enum { WORD_BYTES = PANEL * 4 };  // from one of a column's words to its next
#define ZERO_POINT_MASK 255u      // of a block's first word, whose other bits are its scale
#define FP4_UNIT 0.5f             // of the table, which holds integers

typedef struct {
    octets codes[RUN_STEPS];
    union {
        vec scales[2];           // the second is for the second half, where that has its own
        ints integer_scales[2];  // in a super-block, as `add_scaled` takes them
    };
    vec offset;  // INT8 adds it to each weight, since its zero points are not at the centre
} unpacked_run;

// What the runs of a super-block share.
typedef struct {
    vec scale, minimum_scale;
    ints minimums[CHUNK_RUNS / 2];  // in pairs, as `paired_sums` are
} super_block;

// Every 16 bytes of a vector need a copy of their own.
#define FP4_VALUES 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12
#define IQ4_VALUES -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
static const int8_t FP4_TABLE[] = {FP4_VALUES, FP4_VALUES, FP4_VALUES, FP4_VALUES};
static const int8_t IQ4_TABLE[] = {IQ4_VALUES, IQ4_VALUES, IQ4_VALUES, IQ4_VALUES};

#ifndef LOOK_UP  // each byte's entry, among the table's first 16. Inlined, this is slow to compile.
FUNCTION __attribute__((noinline)) octets LOOK_UP(octets table, octets indices) {
    octets found;
    for (int i = 0; i < 4 * LANES; i++) found[i] = table[indices[i]];
    return found;
}
#endif

INLINE bits word_at(const char *words, int64_t index) { return (bits)load(words + index * WORD_BYTES); }

// Gives `count` bits of each byte from bit `from` on, moved to bit `to`.
INLINE octets field(bits word, int from, int count, int to) {
    const bits moved = from > to ? word >> (from - to) : word << (to - from);
    return (octets)(moved & (((1u << count) - 1) << to) * 0x01010101);
}

INLINE octets nibbles(bits word, int nth) { return field(word, 4 * nth, 4, 0); }

INLINE octets look_up_codes(int format, const int8_t *table, octets indices) {
    return (octets)LOOK_UP((octets)load(table) + (uint8_t)centre(format), indices);
}

// Widens the float16 number in the low bits of each lane.
INLINE vec low_f16(bits word) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    const halves narrow = __builtin_convertvector(word, halves);
    return (vec)WIDEN_F16(&narrow);
}

// Where pairs are summed apart, each of a lane's two sums needs a copy of the scale.
INLINE ints as_integer_scale(ints scale) {
    return SUMS_PAIRS ? (ints)(((bits)scale & 0xffff) | (bits)scale << 16) : scale;
}

// Gives the words that a chunk takes. Only the last of a row may have fewer.
INLINE int64_t chunk_words(int format, int64_t block) {
    switch (format) {
    case INT4: return 32 + CHUNK / block;
    case INT8: return 64 + CHUNK / block;
    case MXFP4:
    case IQ4_XS: return 34;
    case Q5_0:
    case Q5_K: return 44;
    case Q6_K: return 53;
    case Q8_0: return 68;
    default: return 36;
    }
}

// INT4 and INT8: a block has a word with its scale and zero point, and then the codes of one, two or four runs.
INLINE void unpack_zero_point_run(int format, unpacked_run *to, const char *chunk, int run, int64_t block) {
    const int run_words = format == INT4 ? 4 : 8;
    const int shift = __builtin_ctz(block / RUN);
    const int nth_block = run >> shift;
    const bits head = word_at(chunk, nth_block * (1 + (run_words << shift)));
    const char *codes = chunk + (nth_block + 1 + run * run_words) * WORD_BYTES;
    const bits zero_point = head & ZERO_POINT_MASK;
    to->scales[0] = (vec)(head & ~ZERO_POINT_MASK);
    if (format == INT4) {
        bits to_centre = (centre(format) - zero_point) & 255;
        to_centre |= to_centre << 8;
        to_centre |= to_centre << 16;
        UNROLL for (int step = 0; step < RUN_STEPS; step++)
            to->codes[step] = nibbles(word_at(codes, step / 2), step % 2) + (octets)to_centre;
    } else {
        to->offset = __builtin_convertvector(128 - (ints)zero_point, vec) * to->scales[0];
        UNROLL for (int step = 0; step < RUN_STEPS; step++)
            to->codes[step] = (octets)word_at(codes, step) + (uint8_t)(centre(format) - 128);
    }
}

// MXFP4 and NVFP4: a bundle has a word with four blocks' scales, and then the codes of four runs or two.
INLINE void unpack_fp4_run(int format, unpacked_run *to, const char *chunk, int run, vec row_factor) {
    const int bundle_runs = format == MXFP4 ? 4 : 2;
    const int nth_bundle = run / bundle_runs;
    const bits head = word_at(chunk, nth_bundle * (1 + 4 * bundle_runs));
    const char *codes = chunk + (nth_bundle + 1 + 4 * run) * WORD_BYTES;
    const vec unit = row_factor * FP4_UNIT;
    if (format == MXFP4) {
        to->scales[0] = (vec)(head >> 8 * (run % 4) << 23 & 0x7f800000) * unit;
    } else {
        UNROLL for (int half = 0; half < 2; half++) {
            const bits e4m3 = head >> 8 * (run % 2 * 2 + half);
            to->scales[half] = low_f16((e4m3 & 0x80) << 8 | (e4m3 & 0x7f) << 7) * E4M3_OVER_F16 * unit;
        }
    }
    UNROLL for (int step = 0; step < RUN_STEPS; step++)
        to->codes[step] = look_up_codes(format, FP4_TABLE, nibbles(word_at(codes, step / 2), step % 2));
}

// In GGUF's runs of four words, the low nibbles are the first half.
INLINE octets halved_nibbles(const char *codes, int step) {
    return nibbles(word_at(codes, step % HALF_STEPS), step / HALF_STEPS);
}

// Q4_0, Q5_0, Q8_0 and IQ4_NL: a bundle has a word with two runs' scales, and then their codes.
INLINE void unpack_bundled_run(int format, unpacked_run *to, const char *chunk, int run) {
    const int run_words = format == Q8_0 ? 8 : format == Q5_0 ? 5 : 4;
    const char *codes = chunk + (run / 2 + 1 + run * run_words) * WORD_BYTES;
    to->scales[0] = low_f16(word_at(chunk, run / 2 * (1 + 2 * run_words)) >> 16 * (run % 2));
    UNROLL for (int step = 0; step < RUN_STEPS; step++) {
        octets code;
        if (format == Q8_0) code = (octets)word_at(codes, step) + (uint8_t)centre(format);
        else if (format == Q5_0) code = halved_nibbles(codes + WORD_BYTES, step) | field(word_at(codes, 0), step, 1, 4);
        else if (format == Q4_0) code = halved_nibbles(codes, step);
        else code = look_up_codes(format, IQ4_TABLE, halved_nibbles(codes, step));
        to->codes[step] = code;
    }
}

// IQ4_XS: a chunk has a float16 scale, the high 2 bits of each run's integer scale, their low 4 bits, and the codes.
INLINE void unpack_iq4_xs_run(unpacked_run *to, const char *chunk, int run) {
    const bits head = word_at(chunk, 0);
    const ints scale = (ints)((word_at(chunk, 1) >> 4 * run & 15) | (head >> (16 + 2 * run) & 3) << 4) - 32;
    to->scales[0] = low_f16(head) * __builtin_convertvector(scale, vec);
    UNROLL for (int step = 0; step < RUN_STEPS; step++)
        to->codes[step] = look_up_codes(IQ4_XS, IQ4_TABLE, halved_nibbles(chunk + (2 + 4 * run) * WORD_BYTES, step));
}

// Gives the 6-bit scales or minimums of a Q4_K or Q5_K chunk's first four runs or last four, a byte each.
INLINE bits six_bit_numbers(const char *chunk, bool are_minimums, bool are_last) {
    const bits first = word_at(chunk, 1 + are_minimums);
    if (!are_last) return (bits)field(first, 0, 6, 0);
    return (bits)(nibbles(word_at(chunk, 3), are_minimums) | field(first, 6, 2, 4));
}

// Q4_K and Q5_K: a chunk has two float16 scales, three words of 6-bit numbers, any fifth bits, and then the nibbles of
// two runs at a time.
INLINE void unpack_run_with_minimum(int format, unpacked_run *to, const char *chunk, int run) {
    const int first_nibbles = format == Q5_K ? 12 : 4;
    const bits scales = six_bit_numbers(chunk, false, run >= 4);
    to->integer_scales[0] = as_integer_scale((ints)(scales >> 8 * (run % 4) & 255));
    UNROLL for (int step = 0; step < RUN_STEPS; step++) {
        to->codes[step] = nibbles(word_at(chunk, first_nibbles + run / 2 * RUN_STEPS + step), run % 2);
        if (format == Q5_K) to->codes[step] |= field(word_at(chunk, 4 + step), run, 1, 4);
    }
}

// Q6_K: a chunk has a float16 scale, a signed byte for each half run's scale, and then 24 words for each four runs.
// In those, the high bits of all four alternate with the nibbles of the even runs, and the odd runs' nibbles follow.
// That is the order in which they are read, and so not the file's: see `lay_out_codes`.
INLINE void unpack_q6_k_run(unpacked_run *to, const char *chunk, int run) {
    UNROLL for (int half = 0; half < 2; half++) {
        const int byte = run % 2 * 2 + half;
        to->integer_scales[half] = as_integer_scale((ints)(word_at(chunk, 1 + run / 2) << (24 - 8 * byte)) >> 24);
    }
    const char *codes = chunk + (5 + run / 4 * 24) * WORD_BYTES;
    UNROLL for (int step = 0; step < RUN_STEPS; step++) {
        const octets low = nibbles(word_at(codes, run % 2 ? 2 * RUN_STEPS + step : 2 * step), run % 4 / 2);
        to->codes[step] = low | field(word_at(codes, 2 * step + 1), run % 4 * 2, 2, 4);
    }
}

// A chunk of one vector of columns.
typedef struct {
    const char *row, *words;  // where its columns' words start, and where its own do
    int64_t block;
    int num_runs;
} stored_chunk;

// `row` is the start of a panel, or of its second vector.
INLINE stored_chunk find_chunk(int format, const packed_weight *w, const char *row, int64_t index) {
    const int factor_words = format == MXFP4 || format == NVFP4;
    const char *words = row + (factor_words + index * chunk_words(format, w->block)) * WORD_BYTES;
    const int num_runs = has_super_blocks(format) ? CHUNK_RUNS : min(CHUNK_RUNS, w->depth / RUN - index * CHUNK_RUNS);
    return (stored_chunk){row, words, w->block, num_runs};
}

INLINE void unpack_run(int format, unpacked_run *to, stored_chunk from, int run) {
    if (format == INT4 || format == INT8) unpack_zero_point_run(format, to, from.words, run, from.block);
    else if (format == MXFP4 || format == NVFP4) unpack_fp4_run(format, to, from.words, run, load(from.row));
    else if (format == IQ4_XS) unpack_iq4_xs_run(to, from.words, run);
    else if (has_minimums(format)) unpack_run_with_minimum(format, to, from.words, run);
    else if (format == Q6_K) unpack_q6_k_run(to, from.words, run);
    else unpack_bundled_run(format, to, from.words, run);
}

INLINE void unpack_super_block(int format, super_block *to, stored_chunk from) {
    const bits head = word_at(from.words, 0);
    to->scale = low_f16(head);
    if (!has_minimums(format)) return;
    to->minimum_scale = low_f16(head >> 16);
    UNROLL for (int i = 0; i < CHUNK_RUNS / 2; i++)
        to->minimums[i] = (ints)(six_bit_numbers(from.words, true, i / 2) >> 8 * (i % 2) & 0x00ff00ff);
}

// Writes the first weights of the column in this lane of `row`, exactly as they were stored.
INLINE void read_column(int format, float *y, int64_t width, const packed_weight *w, const char *row, int lane) {
    for (int64_t first = 0; first < w->depth; first += RUN) {
        const stored_chunk chunk = find_chunk(format, w, row, first / CHUNK);
        const int run = first / RUN % CHUNK_RUNS;
        unpacked_run u;
        super_block s;
        unpack_run(format, &u, chunk, run);
        if (has_super_blocks(format)) unpack_super_block(format, &s, chunk);
        float offset = format == INT8 ? u.offset[lane] : -0.f;
        if (has_minimums(format))
            offset = -s.minimum_scale[lane] * (s.minimums[run / 4 * 2 + run % 2][lane] >> run % 4 / 2 * 16 & 0xffff);
        for (int step = 0; step < RUN_STEPS; step++) {
            const int half = scales_halves(format) ? step / HALF_STEPS : 0;
            const float scale = has_super_blocks(format) ? s.scale[lane] * (int16_t)u.integer_scales[half][lane]
                                                         : u.scales[half][lane];
            for (int byte = 0; byte < STEP_INPUTS; byte++) {
                const int8_t value = u.codes[step][STEP_INPUTS * lane + byte] - centre(format);
                const int64_t k = first + input_of(format, step, byte);
                if (k < width) y[k] = value * scale + offset;
            }
        }
    }
}
