// The arithmetic of the integer matmul.
//
// A run is summed exactly, in integers, and so is a super-block. `add_run` and `add_super_block` then apply the float
// scales, in order of the inputs. Every tile is made of those two, so a row gets the same bits from all of them.
#pragma once
#include "integer_rounding.h"
#include "integer_unpacking.h"

#ifndef INTEGER_TILE_ROWS
#define INTEGER_TILE_ROWS (REGISTERS / 4)  // a row's sums take two registers
#endif

#ifndef DOT_SHORTS  // c + the dot product of each lane's two 16-bit integers
INLINE ints DOT_SHORTS(ints a, ints b, ints c) {
    return c + ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

#ifndef DOT_BYTES  // partial + the dot product of each lane's unsigned codes and signed inputs
INLINE ints DOT_BYTES(octets codes, ints inputs, ints partial) {
    const shorts even = ((shorts)codes & 255) * (shorts)((signed_shorts)((shorts)inputs << 8) >> 8);
    const shorts odd = ((shorts)codes >> 8) * (shorts)((signed_shorts)inputs >> 8);
    if (SUMS_PAIRS) return (ints)((shorts)partial + even + odd);
    const ints ones = (ints){0} + 0x00010001;
    return DOT_SHORTS((ints)even, ones, DOT_SHORTS((ints)odd, ones, partial));
}
#endif

INLINE ints broadcast(uint32_t word) { return (ints)((bits){0} + word); }
INLINE vec to_floats(ints v) { return __builtin_convertvector(v, vec); }

// Gives sum + a group's partial sum * scale.
INLINE ints add_scaled(ints partial, ints scale, ints sum) {
    return SUMS_PAIRS ? (ints)DOT_SHORTS(partial, scale, sum) : sum + partial * scale;
}

// A chunk of a panel, unpacked once for many rows. The last index is that of the vector of columns.
typedef struct {
    octets codes[CHUNK_RUNS][RUN_STEPS][2];
    run_scales scales[CHUNK_RUNS][2];
    super_block shared[2];
    int num_runs;
} unpacked_chunk;

// The state of some rows by a panel, during one chunk.
typedef struct {
    const unpacked_chunk *unpacked;
    stored_chunk stored[2];
    const rounded_chunk *x[INTEGER_TILE_ROWS];
    float *y[INTEGER_TILE_ROWS];
    ints sums[INTEGER_TILE_ROWS][2];  // of the super-block so far
    vec totals[INTEGER_TILE_ROWS][2];  // without super-blocks: y so far
    const char *ahead;                // the weights to fetch meanwhile,
    int64_t ahead_step;               // and how far apart its fetches are
} integer_tile;

#define FOR_SUMS UNROLL for (int r = 0; r < R; r++) UNROLL for (int c = 0; c < 2; c++)

// Gives the number of fetches that a tile makes in a stored chunk: one for each line, or a few more where all runs
// have the same code.
INLINE int count_fetches(int format) {
    const int lines = ceil_div(chunk_words(format, RUN) * WORD_BYTES, CACHE_LINE);
    return has_super_blocks(format) ? lines : ceil_div(lines, CHUNK_RUNS) * CHUNK_RUNS;
}

// Fetches the share of a chunk's lines that falls to one step. They are fetched in order and at an even pace, however
// the format scatters a run's codes. Otherwise the CPU's own prefetcher loses the stream.
INLINE void fetch_share(int format, integer_tile *t, int64_t run, int step) {
    const int lines = count_fetches(format);
    const int nth = has_super_blocks(format) ? run * RUN_STEPS + step : step;  // a constant, either way
    const int shares = CHUNK_RUNS * RUN_STEPS;
    UNROLL for (int line = lines * nth / shares; line < lines * (nth + 1) / shares; line++) {
        __builtin_prefetch(t->ahead);
        t->ahead = OPAQUE(t->ahead + t->ahead_step);
    }
}

INLINE void add_run(int format, int R, bool is_unpacked, integer_tile *t, int64_t run) {
    const int num_steps = group_steps(format);
    ints run_sums[INTEGER_TILE_ROWS][2] = {0};
    UNROLL for (int group = 0; group < RUN_STEPS / num_steps; group++) {
        ints partial[INTEGER_TILE_ROWS][2];
        FOR_SUMS partial[r][c] = broadcast(centre(format) ? t->x[r]->starts[group][run] : 0);
        UNROLL for (int step = group * num_steps; step < (group + 1) * num_steps; step++) {
            if (!is_unpacked) fetch_share(format, t, run, step);
            octets codes[2];
            UNROLL for (int c = 0; c < 2; c++)
                codes[c] = is_unpacked ? t->unpacked->codes[run][step][c] : unpack_codes(format, t->stored[c], run, step);
            FOR_SUMS partial[r][c] = PINNED((ints)DOT_BYTES(codes[c], broadcast(t->x[r]->codes[step][run]), partial[r][c]));
        }

        run_scales in_registers[2];
        if (!is_unpacked)
            UNROLL for (int c = 0; c < 2; c++) unpack_scales(format, &in_registers[c], t->stored[c], run);
        const run_scales *scales = is_unpacked ? t->unpacked->scales[run] : in_registers;
        const int half = scales_halves(format) ? group : 0;
        const bool is_last = scales_halves(format) || (group + 1) * num_steps == RUN_STEPS;  // under its scale
        FOR_SUMS {
            if (has_super_blocks(format)) {
                t->sums[r][c] = PINNED(add_scaled(partial[r][c], scales[c].integers[half], t->sums[r][c]));
                continue;
            }
            const ints one = as_integer_scale(broadcast(1));
            const ints multiplier = has_multipliers(format) ? broadcast(t->x[r]->multipliers[group][run]) : one;
            run_sums[r][c] = PINNED(add_scaled(partial[r][c], multiplier, run_sums[r][c]));
            if (!is_last) continue;
            vec total = t->totals[r][c];
            total = FMA(to_floats(run_sums[r][c]), scales[c].floats[half] * t->x[r]->scales[run], total);
            if (format == INT8) total = FMA(scales[c].offset, splat(t->x[r]->sums[run]), total);
            t->totals[r][c] = PINNED(total);
            run_sums[r][c] = broadcast(0);
        }
    }
}

// Scales the sums of a super-block whose runs have all been added, and takes off its minimums.
INLINE void add_super_block(int format, int R, bool is_unpacked, integer_tile *t) {
    UNROLL for (int c = 0; c < 2; c++) {
        super_block in_registers;
        if (!is_unpacked) unpack_super_block(format, &in_registers, t->stored[c]);
        const super_block *w = is_unpacked ? &t->unpacked->shared[c] : &in_registers;
        UNROLL for (int r = 0; r < R; r++) {
            vec sum = to_floats(t->sums[r][c]) * w->scale;
            if (has_minimums(format)) {
                ints minimums = broadcast(0);
                UNROLL for (int i = 0; i < CHUNK_RUNS / 2; i++)
                    minimums = (ints)DOT_SHORTS(w->minimums[i], broadcast(t->x[r]->paired_sums[i]), minimums);
                sum = FMA(to_floats(minimums), -w->minimum_scale, sum);
            }
            float *y = t->y[r] + c * LANES;
            store(y, FMA(sum, splat(t->x[r]->scales[0]), load(y)));
        }
    }
}
