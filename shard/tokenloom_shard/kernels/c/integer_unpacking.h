// Reads each stored format, as `kernels/codes` lays it out, into the one form that the integer matmul takes.
// Everything here is for one vector of columns, which is half of a panel.
#pragma once
#include "integer_formats.h"

enum { WORD_BYTES = PANEL * 4 };  // from one of a column's words to its next
#define ZERO_POINT_MASK 255u      // of a block's first word, whose other bits are its scale
#define FP4_UNIT 0.5f             // of the table, which holds integers

typedef struct {
    union {
        vec floats[2];     // the second is for the second half, where that has its own
        ints integers[2];  // in a super-block, as `add_scaled` takes them
    };
    union {
        vec minimum;  // an integer
        vec offset;   // INT8 adds it to each weight, since its zero points are off the centre
    };
} run_scales;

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

INLINE vec to_floats(ints v) { return __builtin_convertvector(v, vec); }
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

// Gives the same chunk of a panel's vector c, from that of its first.
INLINE stored_chunk of_vector(stored_chunk first, int c) {
    return (stored_chunk){first.row + c * sizeof(vec), first.words + c * sizeof(vec), first.block, first.num_runs};
}

// Gives the number of runs whose codes lie in different bits of the same words. Each of those gets code of its own.
INLINE int interleaved_runs(int format) { return has_minimums(format) ? 2 : 1; }

// A run of a chunk.
typedef struct {
    int64_t first;  // of the runs that it is interleaved with
    int nth;        // among those; a constant once inlined
} run_index;

// Outside the formats that fill a chunk with one block, a word of scales heads the codes of a few runs.
typedef struct {
    bits head;
    int nth;  // of the run, among those
    const char *codes;
} headed_run;

INLINE headed_run find_run(int format, stored_chunk chunk, int64_t run) {
    const int run_words = format == INT8 || format == Q8_0 ? 8 : format == Q5_0 ? 5 : 4;
    const int log_runs = format == INT4 || format == INT8 ? __builtin_ctz(chunk.block / RUN) : format == MXFP4 ? 2 : 1;
    const int64_t nth_head = run >> log_runs;
    return (headed_run){.head = word_at(chunk.words, nth_head * (1 + (run_words << log_runs))),
                        .nth = run & ((1 << log_runs) - 1),
                        .codes = chunk.words + (nth_head + 1 + run * run_words) * WORD_BYTES};
}

// In GGUF's runs of four words, the low nibbles are the first half.
INLINE octets halved_nibbles(const char *codes, int step) {
    return nibbles(word_at(codes, step % HALF_STEPS), step / HALF_STEPS);
}

// INT4's codes are moved so that their zero point is at the centre.
INLINE octets int4_codes(headed_run run, int step) {
    bits to_centre = (centre(INT4) - run.head) & ZERO_POINT_MASK;
    to_centre |= to_centre << 8;
    to_centre |= to_centre << 16;
    return nibbles(word_at(run.codes, step / 2), step % 2) + (octets)to_centre;
}

// Q4_K and Q5_K: a chunk has two float16 scales, three words of 6-bit numbers, any fifth bits, and then the nibbles of
// two runs at a time.
INLINE octets codes_over_minimum(int format, const char *chunk, run_index run, int step) {
    const char *codes = chunk + ((format == Q5_K ? 12 : 4) + run.first * (RUN_STEPS / 2)) * WORD_BYTES;
    const octets low = nibbles(word_at(codes, step), run.nth);
    return format == Q5_K ? low | field(word_at(chunk, 4 + step) >> run.first, run.nth, 1, 4) : low;
}

// Gives a run's 6-bit scale or minimum, in such a chunk. Those of the last four runs are in two pieces.
INLINE ints six_bit_number(const char *chunk, bool is_minimum, uint64_t run) {
    const bits first = word_at(chunk, 1 + is_minimum);
    const octets numbers =
        run < 4 ? field(first, 0, 6, 0) : nibbles(word_at(chunk, 3), is_minimum) | field(first, 6, 2, 4);
    return (ints)((bits)numbers >> (int)(8 * (run % 4)) & 255);
}

// Q6_K, as `cpu/q6_k.py` leaves it: a chunk has a float16 scale, a signed byte for each half run's scale, and then
// three words for each half run. Their low 6 bits are its first three steps, and their top 2 bits make up the fourth.
INLINE octets q6_k_codes(const char *chunk, int64_t run, int step) {
    const char *codes = chunk + (5 + 6 * run + step / HALF_STEPS * 3) * WORD_BYTES;
    if (step % HALF_STEPS < 3) return field(word_at(codes, step % HALF_STEPS), 0, 6, 0);
    return field(word_at(codes, 0), 6, 2, 0) | field(word_at(codes, 1), 6, 2, 2) | field(word_at(codes, 2), 6, 2, 4);
}

INLINE octets unpack_codes(int format, stored_chunk chunk, run_index run, int step) {
    if (has_minimums(format)) return codes_over_minimum(format, chunk.words, run, step);
    if (format == Q6_K) return q6_k_codes(chunk.words, run.first, step);
    if (format == IQ4_XS)  // two words of scales head the whole chunk
        return look_up_codes(format, IQ4_TABLE, halved_nibbles(chunk.words + (2 + 4 * run.first) * WORD_BYTES, step));
    const headed_run r = find_run(format, chunk, run.first);
    switch (format) {
    case INT4: return int4_codes(r, step);
    case INT8: return (octets)word_at(r.codes, step) + (uint8_t)(centre(format) - 128);
    case Q8_0: return (octets)word_at(r.codes, step) + (uint8_t)centre(format);
    case Q4_0: return halved_nibbles(r.codes, step);
    case Q5_0: return halved_nibbles(r.codes + WORD_BYTES, step) | field(word_at(r.codes, 0), step, 1, 4);
    case IQ4_NL: return look_up_codes(format, IQ4_TABLE, halved_nibbles(r.codes, step));
    default: return look_up_codes(format, FP4_TABLE, nibbles(word_at(r.codes, step / 2), step % 2));
    }
}

// IQ4_XS starts with a float16 scale, the high 2 bits of each run's integer scale, and then their low 4 bits.
INLINE vec iq4_xs_scale(const char *chunk, int run) {
    const bits head = word_at(chunk, 0);
    const ints scale = (ints)((word_at(chunk, 1) >> 4 * run & 15) | (head >> (16 + 2 * run) & 3) << 4) - 32;
    return low_f16(head) * to_floats(scale);
}

// Gives the scale of a run or of half of one, in a format without super-blocks.
INLINE vec float_scale(int format, stored_chunk chunk, int64_t run, int half) {
    if (format == IQ4_XS) return iq4_xs_scale(chunk.words, run);
    const headed_run r = find_run(format, chunk, run);
    if (format == INT4 || format == INT8) return (vec)(r.head & ~ZERO_POINT_MASK);
    if (format != MXFP4 && format != NVFP4) return low_f16(r.head >> 16 * r.nth);
    const vec unit = load(chunk.row) * FP4_UNIT;  // a row starts with a factor for all of it
    if (format == MXFP4) return (vec)(r.head >> 8 * r.nth << 23 & 0x7f800000) * unit;
    const bits e4m3 = r.head >> 8 * (2 * r.nth + half);
    return low_f16((e4m3 & 0x80) << 8 | (e4m3 & 0x7f) << 7) * E4M3_OVER_F16 * unit;
}

// The same for a format with them.
INLINE ints integer_scale(int format, const char *chunk, uint64_t run, int half) {
    if (has_minimums(format)) return six_bit_number(chunk, false, run);
    const bits pair = word_at(chunk, 1 + run / 2) >> (int)(16 * (run % 2));
    return (ints)(pair << (24 - 8 * half)) >> 24;
}

INLINE run_scales unpack_scales(int format, stored_chunk chunk, int64_t run) {
    run_scales scales = {0};
    UNROLL for (int half = 0; half <= scales_halves(format); half++) {
        if (!has_super_blocks(format)) scales.floats[half] = float_scale(format, chunk, run, half);
        else scales.integers[half] = as_integer_scale(integer_scale(format, chunk.words, run, half));
    }
    if (has_minimums(format)) scales.minimum = to_floats(six_bit_number(chunk.words, true, run));
    if (format == INT8) {
        const ints zero_point = (ints)(find_run(format, chunk, run).head & ZERO_POINT_MASK);
        scales.offset = to_floats(128 - zero_point) * scales.floats[0];
    }
    return scales;
}

// A super-block starts with what its integer scales are multiplied by, and then its minimums.
INLINE vec super_scale(stored_chunk chunk) { return low_f16(word_at(chunk.words, 0)); }
INLINE vec minimum_scale(stored_chunk chunk) { return low_f16(word_at(chunk.words, 0) >> 16); }

// Writes the first weights of the column in this lane of `row`, exactly as they were stored.
INLINE void read_column(int format, float *y, int64_t width, const packed_weight *w, const char *row, int lane) {
    for (int64_t first = 0; first < w->depth; first += RUN) {
        const stored_chunk chunk = find_chunk(format, w, row, first / CHUNK);
        const int run = first / RUN % CHUNK_RUNS;
        const int nth = run % interleaved_runs(format);
        const run_scales scales = unpack_scales(format, chunk, run);
        float offset = -0.f;
        if (format == INT8) offset = scales.offset[lane];
        if (has_minimums(format)) offset = -minimum_scale(chunk)[lane] * scales.minimum[lane];
        _Pragma("GCC unroll 1") for (int step = 0; step < RUN_STEPS; step++) {
            const int half = scales_halves(format) ? step / HALF_STEPS : 0;
            float scale = scales.floats[half][lane];
            if (has_super_blocks(format)) scale = super_scale(chunk)[lane] * (int16_t)scales.integers[half][lane];
            const octets codes = unpack_codes(format, chunk, (run_index){run - nth, nth}, step);
            for (int byte = 0; byte < STEP_INPUTS; byte++) {
                const int8_t value = codes[STEP_INPUTS * lane + byte] - centre(format);
                const int64_t k = first + input_of(format, step, byte);
                if (k < width) y[k] = value * scale + offset;
            }
        }
    }
}
