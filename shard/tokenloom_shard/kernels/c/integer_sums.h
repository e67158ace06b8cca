// The arithmetic of the integer matmul.
//
// A run is summed exactly, in integers, and so is a super-block. `add_runs` or `add_super_block` then applies the float
// scales, in order of the inputs. Every tile is the one `integer_tile`, so a row gets the same bits from all of them.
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

// Gives sum + a group's partial sum * scale.
INLINE ints add_scaled(partial_sum partial, ints scale, ints sum) {
    return SUMS_PAIRS ? (ints)DOT_SHORTS((ints)partial, scale, sum) : sum + (ints)partial * scale;
}

// A chunk of a panel, as its tiles get it. An index of 2 is that of the vector of columns.
typedef struct {
    chunk_scales scales[2];
    bool has_scales;
    stored_chunk stored;                     // of the first vector
    const char *ahead;                       // the weights that a tile fetches as it reads stored codes,
    int64_t ahead_step;                      // and how far apart its fetches are
    octets codes[CHUNK_RUNS][RUN_STEPS][2];  // if they are unpacked
} panel_chunk;

// Some rows of x and of y, at one chunk and one panel.
typedef struct {
    const char *x;
    int64_t x_stride;
    float (*y)[INTEGER_GROUP_PANELS * PANEL];
} tile_rows;

// What a tile has summed, before any scale is applied.
typedef struct {
    partial_sum groups[CHUNK_RUNS][2][INTEGER_TILE_ROWS][2];  // by run, group, row and vector
    vec minimums[INTEGER_TILE_ROWS][2];  // times the runs' sums of inputs, which floats hold exactly
} tile_sums;

// Goes through so many runs, with code of its own for each of `at_once`. Unrolled any further, a tile would not fit the
// CPU's cache of decoded instructions.
#define FOR_RUNS(at_once, count)                                                        \
    _Pragma("GCC unroll 1") for (int64_t first = 0; first < (count); first += (at_once)) \
        UNROLL for (int nth = 0; nth < (at_once); nth++)

#define MINIMUMS_PER_RUN(R) ((2 * (R) + CHUNK_RUNS - 1) / CHUNK_RUNS)
#define FOR_SUMS UNROLL for (int r = 0; r < R; r++) UNROLL for (int c = 0; c < 2; c++)

// Gives the number of fetches that a tile makes in a stored chunk: one for each line, rounded up so that every turn of
// its loop has as many.
INLINE int count_fetches(int format) {
    const int turns = CHUNK_RUNS / interleaved_runs(format);
    return ceil_div(chunk_words(format, RUN) * WORD_BYTES, CACHE_LINE * turns) * turns;
}

// Fetches the share of a chunk's lines that falls to one step. They are fetched in order and at an even pace, however
// the format scatters a run's codes. Otherwise the CPU's own prefetcher loses the stream.
INLINE const char *fetch_share(int format, const char *ahead, int64_t ahead_step, run_index run, int step) {
    const int lines = count_fetches(format);
    const int nth = run.nth * RUN_STEPS + step;
    const int shares = CHUNK_RUNS * RUN_STEPS;
    UNROLL for (int line = lines * nth / shares; line < lines * (nth + 1) / shares; line++) {
        __builtin_prefetch(ahead);
        ahead = OPAQUE(ahead + ahead_step);
    }
    return ahead;
}

// Takes one step of the sums of minimums that fall to a run. A run has one output's, or two, and a step adds one term.
// Spread out so, they are done by float units that would be idle.
INLINE void sum_minimums(int R, vec *totals, tile_sums *to, const panel_chunk *w, const tile_rows *rows, run_index run,
                         int step) {
    UNROLL for (int i = 0; i < MINIMUMS_PER_RUN(R); i++) {
        const uint64_t output = i * CHUNK_RUNS + run.first + run.nth;
        const uint64_t r = output / 2 % R, c = output % 2;  // a smaller tile repeats itself, which is quicker than to ask
        const rounded_chunk *x = (const rounded_chunk *)(rows->x + r * rows->x_stride);
        totals[i] = PINNED((vec)FMA(w->scales[c].minimums[step], splat(x->sums[step]), totals[i]));
        if (step == RUN_STEPS - 1) to->minimums[r][c] = totals[i];
    }
}

// Takes the dot products of one run. Gives where fetching has got to, which is only done for stored codes.
INLINE const char *sum_run(int format, int R, bool is_unpacked, tile_sums *to, const panel_chunk *w,
                           const tile_rows *rows, const rounded_chunk *const *x, run_index index, const char *ahead) {
    const int64_t run = index.first + index.nth;
    const int num_steps = group_steps(format);
    const int64_t ahead_step = w->ahead_step;
    const stored_chunk stored[2] = {w->stored, second_vector(w->stored)};
    vec minimums[2] = {0};
    UNROLL for (int group = 0; group < RUN_STEPS / num_steps; group++) {
        partial_sum sums[INTEGER_TILE_ROWS][2];
        FOR_SUMS sums[r][c] = (partial_sum)broadcast(centre(format) ? x[r]->starts[group][run] : 0);
        UNROLL for (int step = group * num_steps; step < (group + 1) * num_steps; step++) {
            if (!is_unpacked) ahead = fetch_share(format, ahead, ahead_step, index, step);
            if (has_minimums(format) && R >= 4) sum_minimums(R, minimums, to, w, rows, index, step);
            octets codes[2];
            UNROLL for (int c = 0; c < 2; c++)
                codes[c] = is_unpacked ? w->codes[run][step][c] : unpack_codes(format, stored[c], index, step);
            FOR_SUMS {
                const ints inputs = broadcast(x[r]->codes[step][run]);
                sums[r][c] = PINNED((partial_sum)DOT_BYTES(codes[c], inputs, sums[r][c]));
            }
        }
        FOR_SUMS to->groups[run][group][r][c] = sums[r][c];
    }
    return ahead;
}

// Adds a chunk's sums to y, each run under its float scale.
INLINE void add_runs(int format, int R, const tile_rows *rows, const tile_sums *from, const panel_chunk *w,
                     const rounded_chunk *const *x, int64_t first, int64_t count) {
    const int num_groups = RUN_STEPS / group_steps(format);
    const ints one = as_integer_scale(broadcast(1));
    vec totals[INTEGER_TILE_ROWS][2];
    FOR_SUMS totals[r][c] = load(rows->y[r] + c * LANES);
    _Pragma("GCC unroll 1") for (int64_t run = first; run < first + count; run++)
        FOR_SUMS {
            const float x_scale = x[r]->scales[run];
            ints sum = broadcast(0);
            UNROLL for (int group = 0; group < num_groups; group++) {
                const ints multiplier = has_multipliers(format) ? broadcast(x[r]->multipliers[group][run]) : one;
                sum = add_scaled(from->groups[run][group][r][c], multiplier, sum);
                if (!scales_halves(format) && group < num_groups - 1) continue;
                const vec scale = w->scales[c].floats[run][scales_halves(format) ? group : 0];
                totals[r][c] = PINNED((vec)FMA(to_floats(sum), scale * x_scale, totals[r][c]));
                sum = broadcast(0);
            }
            if (format == INT8) totals[r][c] = FMA(w->scales[c].offsets[run], splat(x[r]->sums[run] * x_scale), totals[r][c]);
        }
    FOR_SUMS store(rows->y[r] + c * LANES, totals[r][c]);
}

// Adds a super-block's sums to y, less its minimums.
INLINE void add_super_block(int format, int R, const tile_rows *rows, const tile_sums *from, const panel_chunk *w,
                            const rounded_chunk *const *x) {
    ints sums[INTEGER_TILE_ROWS][2] = {0};
    UNROLL for (int run = 0; run < CHUNK_RUNS; run++)
        UNROLL for (int group = 0; group < RUN_STEPS / group_steps(format); group++)
            FOR_SUMS {
                const ints scale = w->scales[c].integers[run][scales_halves(format) ? group : 0];
                sums[r][c] = PINNED(add_scaled(from->groups[run][group][r][c], scale, sums[r][c]));
            }
    FOR_SUMS {
        vec sum = to_floats(sums[r][c]) * w->scales[c].super_scale;
        if (has_minimums(format)) {
            vec minimums = splat(0);
            if (R >= 4) minimums = from->minimums[r][c];
            else UNROLL for (int run = 0; run < CHUNK_RUNS; run++) minimums = FMA(w->scales[c].minimums[run], splat(x[r]->sums[run]), minimums);
            sum = FMA(minimums, -w->scales[c].minimum_scale, sum);
        }
        float *y = rows->y[r] + c * LANES;
        store(y, FMA(sum, splat(x[r]->scales[0]), load(y)));
    }
}

// Unpacks a chunk's scales, unless an earlier tile has.
INLINE void ready_scales(int format, panel_chunk *w) {
    if (w->has_scales) return;
    w->has_scales = true;
    const stored_chunk stored = w->stored;
    _Pragma("GCC unroll 1") for (int c = 0; c < 2; c++)
        unpack_scales(format, &w->scales[c], c ? second_vector(stored) : stored);
}

// Adds a chunk to R rows of y. Its codes are unpacked already, or else are unpacked in registers. Which it is, and R,
// are constants once inlined. All the dot products come first: Zen 2 loses a cycle whenever its multiplier changes
// from those to scaling.
INLINE void integer_tile(int format, int R, bool is_unpacked, panel_chunk *w, const tile_rows *given) {
    const tile_rows rows = *given;
    const rounded_chunk *x[INTEGER_TILE_ROWS];
    UNROLL for (int r = 0; r < R; r++) x[r] = (const rounded_chunk *)OPAQUE(rows.x + r * rows.x_stride);
    tile_sums memory;
    tile_sums *sums = OPAQUE(&memory);  // or the compiler tries to keep them in registers
    const char *ahead = w->ahead;
    const bool scales_at_once = R <= 2 && !has_super_blocks(format);
    const int at_once = is_unpacked ? 1 : interleaved_runs(format);
    const int num_runs = has_super_blocks(format) ? CHUNK_RUNS : w->stored.num_runs;
    if (!is_unpacked && has_super_blocks(format)) ready_scales(format, w);
    FOR_RUNS(at_once, num_runs) {
        const int64_t run = first + nth;
        const int64_t next_tiles_share = R * rows.x_stride + run * (sizeof(rounded_chunk) / CHUNK_RUNS);
        if (is_unpacked)
            UNROLL for (int r = 0; r < R; r++) __builtin_prefetch((const char *)x[r] + next_tiles_share);
        ahead = sum_run(format, R, is_unpacked, sums, w, &rows, x, (run_index){first, nth}, ahead);
        if (!scales_at_once) continue;
        unpack_run_scales(format, &w->scales[0], w->stored, run);
        unpack_run_scales(format, &w->scales[1], second_vector(w->stored), run);
        add_runs(format, R, &rows, sums, w, x, run, 1);
    }
    w->ahead = ahead;
    if (scales_at_once) return;
    if (!is_unpacked && !has_super_blocks(format)) ready_scales(format, w);  // they lie among the codes
    if (has_super_blocks(format)) add_super_block(format, R, &rows, sums, w, x);
    else add_runs(format, R, &rows, sums, w, x, 0, num_runs);
}
