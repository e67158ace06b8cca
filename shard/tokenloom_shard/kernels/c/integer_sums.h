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

// The state of R rows by C vectors of columns. R and C are constants once inlined.
typedef struct {
    const rounded_chunk *x[INTEGER_TILE_ROWS];
    ints sums[INTEGER_TILE_ROWS][2];  // of the super-block so far
    vec totals[INTEGER_TILE_ROWS][2];
} integer_tile;

// Adds one run. `w` has it for each of the C vectors, of which the first is the tile's vector `first`.
INLINE void add_run(int format, int R, int C, integer_tile *t, int first, const unpacked_run *w, int run) {
    const int num_steps = group_steps(format);
    ints run_sums[INTEGER_TILE_ROWS][2] = {0};
    UNROLL for (int group = 0; group < RUN_STEPS / num_steps; group++) {
        ints partial[INTEGER_TILE_ROWS][2];
        UNROLL for (int r = 0; r < R; r++)
            partial[r][0] = partial[r][1] = broadcast(centre(format) ? t->x[r]->starts[group][run] : 0);
        UNROLL for (int step = group * num_steps; step < (group + 1) * num_steps; step++)
            UNROLL for (int r = 0; r < R; r++) {
                const ints inputs = broadcast(t->x[r]->codes[step][run]);
                UNROLL for (int c = 0; c < C; c++)
                    partial[r][c] = PINNED((ints)DOT_BYTES(w[c].codes[step], inputs, partial[r][c]));
            }

        const int half = scales_halves(format) ? group : 0;
        const bool is_last = scales_halves(format) || (group + 1) * num_steps == RUN_STEPS;  // under its scale
        UNROLL for (int r = 0; r < R; r++)
            UNROLL for (int c = 0; c < C; c++) {
                if (has_super_blocks(format)) {
                    ints *sum = &t->sums[r][first + c];
                    *sum = PINNED(add_scaled(partial[r][c], w[c].integer_scales[half], *sum));
                    continue;
                }
                const ints one = as_integer_scale(broadcast(1));
                const ints multiplier = has_multipliers(format) ? broadcast(t->x[r]->multipliers[group][run]) : one;
                run_sums[r][c] = PINNED(add_scaled(partial[r][c], multiplier, run_sums[r][c]));
                if (!is_last) continue;
                vec total = t->totals[r][first + c];
                total = FMA(to_floats(run_sums[r][c]), w[c].scales[half] * t->x[r]->scales[run], total);
                if (format == INT8) total = FMA(w[c].offset, splat(t->x[r]->sums[run]), total);
                t->totals[r][first + c] = PINNED(total);
                run_sums[r][c] = broadcast(0);
            }
    }
}

// Scales the sums of a super-block whose runs have all been added, and takes off its minimums.
INLINE void add_super_block(int format, int R, integer_tile *t, const super_block *w) {
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < 2; c++) {
            vec sum = to_floats(t->sums[r][c]) * w[c].scale;
            if (has_minimums(format)) {
                ints minimums = broadcast(0);
                UNROLL for (int i = 0; i < CHUNK_RUNS / 2; i++)
                    minimums = (ints)DOT_SHORTS(w[c].minimums[i], broadcast(t->x[r]->paired_sums[i]), minimums);
                sum = FMA(to_floats(minimums), -w[c].minimum_scale, sum);
            }
            t->totals[r][c] = PINNED((vec)FMA(sum, splat(t->x[r]->scales[0]), t->totals[r][c]));
            t->sums[r][c] = broadcast(0);
        }
}
