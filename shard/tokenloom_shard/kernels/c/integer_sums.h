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

// A group's sum so far. If its type differed from that of the instruction, GCC would copy it at every step.
#if SUMS_PAIRS
typedef shorts partial_sum;
#else
typedef ints partial_sum;
#endif

#ifndef DOT_SHORTS  // c + the dot product of each lane's two 16-bit integers
INLINE ints DOT_SHORTS(ints a, ints b, ints c) {
    return c + ((ints)((bits)a << 16) >> 16) * ((ints)((bits)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

#ifndef DOT_BYTES  // partial + the dot product of each lane's unsigned codes and signed inputs
INLINE partial_sum DOT_BYTES(octets codes, ints inputs, partial_sum partial) {
    const shorts even = ((shorts)codes & 255) * (shorts)((signed_shorts)((shorts)inputs << 8) >> 8);
    const shorts odd = ((shorts)codes >> 8) * (shorts)((signed_shorts)inputs >> 8);
    if (SUMS_PAIRS) return (partial_sum)((shorts)partial + even + odd);
    const ints ones = (ints){0} + 0x00010001;
    return (partial_sum)DOT_SHORTS((ints)even, ones, DOT_SHORTS((ints)odd, ones, (ints)partial));
}
#endif

INLINE ints broadcast(uint32_t word) { return (ints)((bits){0} + word); }
INLINE vec to_floats(ints v) { return __builtin_convertvector(v, vec); }

// Gives sum + a group's partial sum * scale.
INLINE ints add_scaled(partial_sum partial, ints scale, ints sum) {
    return SUMS_PAIRS ? (ints)DOT_SHORTS((ints)partial, scale, sum) : sum + (ints)partial * scale;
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
    float (*y)[INTEGER_GROUP_PANELS * PANEL];
    partial_sum (*partials)[2][INTEGER_TILE_ROWS][2];  // by run, group, row and vector
    const char *ahead;   // the weights to fetch meanwhile,
    int64_t ahead_step;  // and how far apart its fetches are
} integer_tile;

#define FOR_SUMS UNROLL for (int r = 0; r < R; r++) UNROLL for (int c = 0; c < 2; c++)

// Gives the number of fetches that a tile makes in a stored chunk: one for each line, rounded up so that every turn of
// its loop has as many.
INLINE int count_fetches(int format) {
    const int turns = CHUNK_RUNS / interleaved_runs(format);
    return ceil_div(chunk_words(format, RUN) * WORD_BYTES, CACHE_LINE * turns) * turns;
}

// Fetches the share of a chunk's lines that falls to one step. They are fetched in order and at an even pace, however
// the format scatters a run's codes. Otherwise the CPU's own prefetcher loses the stream.
INLINE void fetch_share(int format, integer_tile *t, run_index run, int step) {
    const int lines = count_fetches(format);
    const int nth = run.nth * RUN_STEPS + step;
    const int shares = CHUNK_RUNS * RUN_STEPS;
    UNROLL for (int line = lines * nth / shares; line < lines * (nth + 1) / shares; line++) {
        __builtin_prefetch(t->ahead);
        t->ahead = OPAQUE(t->ahead + t->ahead_step);
    }
}

// Sums the groups of one run.
INLINE void sum_run(int format, int R, bool is_unpacked, integer_tile *t, run_index index) {
    const int64_t run = index.first + index.nth;
    const int num_steps = group_steps(format);
    UNROLL for (int group = 0; group < RUN_STEPS / num_steps; group++) {
        partial_sum sums[INTEGER_TILE_ROWS][2];
        FOR_SUMS sums[r][c] = (partial_sum)broadcast(centre(format) ? t->x[r]->starts[group][run] : 0);
        UNROLL for (int step = group * num_steps; step < (group + 1) * num_steps; step++) {
            if (!is_unpacked) fetch_share(format, t, index, step);
            octets codes[2];
            UNROLL for (int c = 0; c < 2; c++)
                codes[c] = is_unpacked ? t->unpacked->codes[run][step][c] : unpack_codes(format, t->stored[c], index, step);
            FOR_SUMS {
                const ints inputs = broadcast(t->x[r]->codes[step][run]);
                sums[r][c] = PINNED((partial_sum)DOT_BYTES(codes[c], inputs, sums[r][c]));
            }
        }
        FOR_SUMS t->partials[run][group][r][c] = sums[r][c];
    }
}

// Gives a run's scales, for the vector c. Unless they are unpacked already, they are put in `spare`.
INLINE const run_scales *find_scales(int format, bool is_unpacked, const integer_tile *t, int64_t run, int c,
                                     run_scales *spare) {
    if (is_unpacked) return &t->unpacked->scales[run][c];
    unpack_scales(format, spare, t->stored[c], run);
    return spare;
}

// Adds a chunk's sums to y, each run under its float scale.
INLINE void add_runs(int format, int R, bool is_unpacked, const integer_tile *t, int64_t num_runs) {
    const int num_groups = RUN_STEPS / group_steps(format);
    vec totals[INTEGER_TILE_ROWS][2];
    FOR_SUMS totals[r][c] = load(t->y[r] + c * LANES);
    _Pragma("GCC unroll 1") for (int64_t run = 0; run < num_runs; run++) {
        run_scales spare[2];
        const run_scales *scales[2];
        UNROLL for (int c = 0; c < 2; c++) scales[c] = find_scales(format, is_unpacked, t, run, c, &spare[c]);
        FOR_SUMS {
            ints sum = broadcast(0);
            UNROLL for (int group = 0; group < num_groups; group++) {
                const ints one = as_integer_scale(broadcast(1));
                const ints multiplier = has_multipliers(format) ? broadcast(t->x[r]->multipliers[group][run]) : one;
                sum = add_scaled(t->partials[run][group][r][c], multiplier, sum);
                if (!scales_halves(format) && group < num_groups - 1) continue;
                const vec scale = scales[c]->floats[scales_halves(format) ? group : 0] * t->x[r]->scales[run];
                totals[r][c] = PINNED((vec)FMA(to_floats(sum), scale, totals[r][c]));
                sum = broadcast(0);
            }
            if (format == INT8) totals[r][c] = FMA(scales[c]->offset, splat(t->x[r]->sums[run]), totals[r][c]);
        }
    }
    FOR_SUMS store(t->y[r] + c * LANES, totals[r][c]);
}

// Adds a super-block's sums to y, less its minimums.
INLINE void add_super_block(int format, int R, bool is_unpacked, const integer_tile *t) {
    UNROLL for (int c = 0; c < 2; c++) {
        ints sums[INTEGER_TILE_ROWS] = {0};
        UNROLL for (int run = 0; run < CHUNK_RUNS; run++) {
            run_scales spare;
            const run_scales *scales = find_scales(format, is_unpacked, t, run, c, &spare);
            UNROLL for (int group = 0; group < RUN_STEPS / group_steps(format); group++) {
                const ints scale = scales->integers[scales_halves(format) ? group : 0];
                UNROLL for (int r = 0; r < R; r++) sums[r] = PINNED(add_scaled(t->partials[run][group][r][c], scale, sums[r]));
            }
        }
        super_block spare;
        if (!is_unpacked) unpack_super_block(format, &spare, t->stored[c]);
        const super_block *w = is_unpacked ? &t->unpacked->shared[c] : &spare;
        UNROLL for (int r = 0; r < R; r++) {
            vec sum = to_floats(sums[r]) * w->scale;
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

INLINE void add_chunk(int format, int R, bool is_unpacked, const integer_tile *t, int64_t num_runs) {
    if (has_super_blocks(format)) add_super_block(format, R, is_unpacked, t);
    else add_runs(format, R, is_unpacked, t, num_runs);
}
