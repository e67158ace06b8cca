// A tile of the integer matmul: a few rows by one chunk of a panel.
//
// A run is summed exactly, in integers, and so is a super-block. `scale_run` and `end_chunk` then apply the float
// scales, in order of the inputs. Every tile is made of those two, so a row gets the same bits from all of them.
#pragma once
#include "integer_rounding.h"
#include "integer_unpacking.h"

#define INTEGER_TILE_ROWS (REGISTERS / 4)  // a row's sums take two registers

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

// A chunk of a panel, as its tiles get it. Here and below, c is one of a panel's two vectors of columns.
typedef struct {
    octets codes[CHUNK_RUNS][RUN_STEPS][2];  // if they are unpacked
    run_scales scales[CHUNK_RUNS][2];        // once `has_scales`
    vec super_scales[2], minimum_scales[2];  // likewise
    bool has_scales;
    stored_chunk stored;
    const char *ahead;   // the weights that a tile fetches as it reads stored codes,
    int64_t ahead_step;  // and how far apart its fetches are
} panel_chunk;

// Some rows of x and of y, at one chunk and one panel.
typedef struct {
    const char *x;
    int64_t x_stride;
    float (*y)[INTEGER_GROUP_PANELS * PANEL];
} tile_rows;

// What a tile has summed, before any scale is applied. This lies in memory.
typedef struct {
    partial_sum groups[CHUNK_RUNS][2][INTEGER_TILE_ROWS][2];  // by run, group, row and c
    vec minimums[INTEGER_TILE_ROWS][2];  // times the runs' sums of inputs, which floats hold exactly
} unscaled_sums;

// The state of a tile. This lies in registers, as far as it is in use.
typedef struct {
    tile_rows rows;
    const rounded_chunk *x[INTEGER_TILE_ROWS];
    stored_chunk stored;
    const char *ahead;
    int64_t ahead_step;
    unscaled_sums *unscaled;
    ints scaled[INTEGER_TILE_ROWS][2];  // of a super-block, under the runs' integer scales
    vec totals[INTEGER_TILE_ROWS][2];   // without super-blocks: y. With them: the minimums, for few rows
} tile_state;

// With one row or two, memory sets the pace, and it is quickest if the work between fetches is even. So each run is
// scaled at once. Larger tiles take all their dot products first: Zen 2's multiplier loses a cycle at each change.
INLINE bool scales_at_once(int R) { return R <= 2; }

// Goes through so many runs, with code of its own for each of `at_once`. Unrolled any further, a tile would not fit the
// CPU's cache of decoded instructions. The body has `first` and `nth`, whose sum is the run.
#define FOR_RUNS(at_once, count)                                                         \
    _Pragma("GCC unroll 1") for (int64_t first = 0; first < (count); first += (at_once)) \
        UNROLL for (int nth = 0; nth < (at_once); nth++)

// The body has a row `r` of the tile's R, and a vector of columns `c`.
#define FOR_OUTPUTS UNROLL for (int r = 0; r < R; r++) UNROLL for (int c = 0; c < 2; c++)

// Gives the number of fetches that a tile makes in a stored chunk: one for each line, rounded up so that every turn of
// its loop has as many.
INLINE int count_fetches(int format) {
    const int turns = CHUNK_RUNS / interleaved_runs(format);
    return ceil_div(chunk_words(format, RUN) * WORD_BYTES, CACHE_LINE * turns) * turns;
}

// Fetches the share of a chunk's lines that falls to one step. They are fetched in order and at an even pace, however
// the format scatters a run's codes. Otherwise the CPU's own prefetcher loses the stream.
INLINE void fetch_share(int format, tile_state *t, run_index run, int step) {
    const int lines = count_fetches(format);
    const int nth = run.nth * RUN_STEPS + step;
    const int shares = CHUNK_RUNS * RUN_STEPS;
    UNROLL for (int line = lines * nth / shares; line < lines * (nth + 1) / shares; line++) {
        __builtin_prefetch(t->ahead);
        t->ahead = OPAQUE(t->ahead + t->ahead_step);
    }
}

// Fetches a run's share of the next tile's x.
INLINE void fetch_next_rows(int R, const tile_state *t, int64_t run) {
    const int64_t offset = R * t->rows.x_stride + run * (sizeof(rounded_chunk) / CHUNK_RUNS);
    UNROLL for (int r = 0; r < R; r++) __builtin_prefetch((const char *)t->x[r] + offset);
}

// A larger tile sums its minimums beside its dot products, on float units that would be idle. Each run has an output
// or two to sum, and each of its steps adds a term.
INLINE void add_minimums(int R, vec *sums, const tile_state *t, const panel_chunk *w, uint64_t run, int step) {
    UNROLL for (int i = 0; i < 2 * R / CHUNK_RUNS; i++) {
        const uint64_t r = (i * CHUNK_RUNS + run) / 2, c = run % 2;
        const rounded_chunk *x = (const rounded_chunk *)(t->rows.x + r * t->rows.x_stride);
        sums[i] = PINNED((vec)FMA(w->scales[step][c].minimum, splat(x->sums[step]), sums[i]));
        if (step == RUN_STEPS - 1) t->unscaled->minimums[r][c] = sums[i];
    }
}

// Takes the dot products of one run.
INLINE void sum_run(int format, int R, bool is_unpacked, tile_state *t, const panel_chunk *w, run_index index) {
    const int64_t run = index.first + index.nth;
    const int num_steps = group_steps(format);
    vec minimums[2] = {0};
    UNROLL for (int group = 0; group < RUN_STEPS / num_steps; group++) {
        partial_sum sums[INTEGER_TILE_ROWS][2];
        FOR_OUTPUTS sums[r][c] = (partial_sum)broadcast(centre(format) ? t->x[r]->starts[group][run] : 0);
        UNROLL for (int step = group * num_steps; step < (group + 1) * num_steps; step++) {
            if (!is_unpacked) fetch_share(format, t, index, step);
            if (has_minimums(format) && !scales_at_once(R)) add_minimums(R, minimums, t, w, run, step);
            octets codes[2];
            UNROLL for (int c = 0; c < 2; c++)
                if (is_unpacked) codes[c] = w->codes[run][step][c];
                else codes[c] = unpack_codes(format, of_vector(t->stored, c), index, step);
            FOR_OUTPUTS {
                const ints inputs = broadcast(t->x[r]->codes[step][run]);
                sums[r][c] = PINNED((partial_sum)DOT_BYTES(codes[c], inputs, sums[r][c]));
            }
        }
        FOR_OUTPUTS t->unscaled->groups[scales_at_once(R) ? 0 : run][group][r][c] = sums[r][c];
    }
}

INLINE void start_scaling(int format, int R, tile_state *t) {
    FOR_OUTPUTS {
        t->scaled[r][c] = broadcast(0);
        t->totals[r][c] = has_super_blocks(format) ? splat(0) : load(t->rows.y[r] + c * LANES);
    }
}

// Adds the sums of one run under its scales, which are by c.
INLINE void scale_run(int format, int R, tile_state *t, const run_scales *scales, int64_t run) {
    const int num_groups = RUN_STEPS / group_steps(format);
    const ints one = as_integer_scale(broadcast(1));
    FOR_OUTPUTS {
        const rounded_chunk *x = t->x[r];
        vec *total = &t->totals[r][c];
        ints sum = broadcast(0);
        UNROLL for (int group = 0; group < num_groups; group++) {
            const partial_sum partial = t->unscaled->groups[scales_at_once(R) ? 0 : run][group][r][c];
            const int half = scales_halves(format) ? group : 0;
            if (has_super_blocks(format)) {
                t->scaled[r][c] = PINNED(add_scaled(partial, scales[c].integers[half], t->scaled[r][c]));
                continue;
            }
            sum = add_scaled(partial, has_multipliers(format) ? broadcast(x->multipliers[group][run]) : one, sum);
            if (!scales_halves(format) && group < num_groups - 1) continue;  // the next has the same scale
            *total = PINNED((vec)FMA(to_floats(sum), scales[c].floats[half] * x->scales[run], *total));
            sum = broadcast(0);
        }
        if (format == INT8) *total = FMA(scales[c].offset, splat(x->sums[run] * x->scales[run]), *total);
        if (has_minimums(format) && scales_at_once(R)) *total = FMA(scales[c].minimum, splat(x->sums[run]), *total);
    }
}

// Writes y, once all runs are scaled. A super-block still needs its float scales.
INLINE void end_chunk(int format, int R, const tile_state *t, const panel_chunk *w) {
    FOR_OUTPUTS {
        float *y = t->rows.y[r] + c * LANES;
        if (!has_super_blocks(format)) {
            store(y, t->totals[r][c]);
            continue;
        }
        vec sum = to_floats(t->scaled[r][c]) * w->super_scales[c];
        if (has_minimums(format)) {
            const vec minimums = scales_at_once(R) ? t->totals[r][c] : t->unscaled->minimums[r][c];
            sum = FMA(minimums, -w->minimum_scales[c], sum);
        }
        store(y, FMA(sum, splat(t->x[r]->scales[0]), load(y)));
    }
}

INLINE void unpack_super_scales(int format, panel_chunk *w, stored_chunk stored) {
    UNROLL for (int c = 0; c < 2; c++) {
        if (has_super_blocks(format)) w->super_scales[c] = super_scale(of_vector(stored, c));
        if (has_minimums(format)) w->minimum_scales[c] = minimum_scale(of_vector(stored, c));
    }
}

// Unpacks all of a chunk's scales, unless an earlier tile has.
INLINE void ready_scales(int format, panel_chunk *restrict w) {
    if (w->has_scales) return;
    w->has_scales = true;
    const stored_chunk stored = w->stored;
    unpack_super_scales(format, w, stored);
    _Pragma("GCC unroll 1") for (int c = 0; c < 2; c++)
        UNROLL for (int run = 0; run < CHUNK_RUNS; run++) {
            if (!has_super_blocks(format) && run == stored.num_runs) break;
            const run_scales scales = unpack_scales(format, of_vector(stored, c), run);
            w->scales[run][c].floats[0] = scales.floats[0];
            if (scales_halves(format)) w->scales[run][c].floats[1] = scales.floats[1];
            if (has_minimums(format) || format == INT8) w->scales[run][c].offset = scales.offset;
        }
}

// Adds a chunk to R rows of y. Its codes are unpacked already, or else are unpacked in registers. The first three
// arguments are constants once inlined.
INLINE void integer_tile(int format, int R, bool is_unpacked, panel_chunk *w, const tile_rows *rows) {
    unscaled_sums unscaled;
    tile_state t = {.rows = *rows, .stored = w->stored, .ahead = w->ahead, .ahead_step = w->ahead_step};
    t.unscaled = scales_at_once(R) ? &unscaled : OPAQUE(&unscaled);  // or the compiler tries to hold them in registers
    UNROLL for (int r = 0; r < R; r++) t.x[r] = (const rounded_chunk *)OPAQUE(rows->x + r * rows->x_stride);
    const int at_once = is_unpacked ? 1 : interleaved_runs(format);
    const int num_runs = has_super_blocks(format) ? CHUNK_RUNS : t.stored.num_runs;

    if (scales_at_once(R)) {
        start_scaling(format, R, &t);
        FOR_RUNS(at_once, num_runs) {
            sum_run(format, R, false, &t, w, (run_index){first, nth});
            run_scales scales[2];
            UNROLL for (int c = 0; c < 2; c++) scales[c] = unpack_scales(format, of_vector(t.stored, c), first + nth);
            scale_run(format, R, &t, scales, first + nth);
        }
        unpack_super_scales(format, w, t.stored);
    } else {
        if (!is_unpacked && has_super_blocks(format)) ready_scales(format, w);
        FOR_RUNS(at_once, num_runs) {
            if (is_unpacked) fetch_next_rows(R, &t, first);
            sum_run(format, R, is_unpacked, &t, w, (run_index){first, nth});
        }
        if (!is_unpacked && !has_super_blocks(format)) ready_scales(format, w);  // which came in with the codes
        start_scaling(format, R, &t);
        const int scaled_at_once = has_super_blocks(format) ? CHUNK_RUNS : 1;
        FOR_RUNS(scaled_at_once, num_runs) scale_run(format, R, &t, w->scales[first + nth], first + nth);
    }
    end_chunk(format, R, &t, w);
    w->ahead = t.ahead;
}
