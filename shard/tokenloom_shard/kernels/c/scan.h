// Mamba-2's selective scan. `SelectiveScan` in `operands/scan.py` gives its arithmetic.
//
// The columns of a head's state are independent. So a task takes one block of them, which lies as [row][column] and
// stays in L1, through all of a sequence's tokens. One pass both applies a token and reads its output.
#pragma once
#include "activations.h"
#include "state.h"

enum { BLOCK_VECTORS = STATE_COLUMNS / LANES };  // in a row of a block

typedef struct {
    state_cache cache;
    history x_and_b, time_steps;
    const float *decay_rates, *time_biases, *skips;
    int64_t heads, head_dim, groups, state_size;
    double least_step, most_step;
} scan_arguments;

// One token's inputs to one block.
typedef struct {
    float x[STATE_COLUMNS];
    const float *b, *c;
    float step, decay;
} scan_token;

// Applies a token to a block, and gives its C times the new state. `to` may be `from`.
INLINE void scan_block(float *to, const float *from, int64_t num_rows, const scan_token *token, vec *read_out) {
    const float *b = token->b;
    const float *c = token->c;
    const vec decay = splat(token->decay);
    vec changes[BLOCK_VECTORS], sums[BLOCK_VECTORS];
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
        changes[v] = load(token->x + v * LANES) * token->step;
        sums[v] = splat(0);
    }
    for (int64_t row = 0; row < num_rows; row++) {
        const vec row_b = splat(b[row]);
        const vec row_c = splat(c[row]);
        UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) {
            const int64_t at = row * STATE_COLUMNS + v * LANES;
            const vec state = FMA(row_b, changes[v], load(from + at) * decay);
            store(to + at, state);
            sums[v] = FMA(row_c, state, sums[v]);
        }
    }
    UNROLL for (int v = 0; v < BLOCK_VECTORS; v++) read_out[v] = sums[v];
}

// Sets a token's step and decay.
INLINE void time_token(scan_token *token, const scan_arguments *a, const state_step *step, int64_t head,
                       int64_t position) {
    const float given = *find_input(step, &a->time_steps, position, head);
    token->step = softplus(given + a->time_biases[head]);
    if (token->step < a->least_step) token->step = a->least_step;
    if (token->step > a->most_step) token->step = a->most_step;
    token->decay = decay_over(token->step, a->decay_rates[head]);
}

// Writes `count` outputs of a token to `y`.
INLINE void write_gated(float *y, const float *gates, int64_t count, const scan_token *token, float skip,
                        const vec *read_out) {
    vec outputs[BLOCK_VECTORS];
    for (int64_t i = 0; i < count; i += LANES) {
        const vec ungated = FMA(splat(skip), load(token->x + i), read_out[i / LANES]);
        outputs[i / LANES] = ungated * silu(load_or(gates, i, count, 0));
    }
    memcpy(y, outputs, count * sizeof(float));
}

// One sequence's tokens, the replayed ones first, through one block.
FUNCTION void scan_task(const void *context, int64_t i) {
    const op *o = context;
    const scan_arguments *a = o->arguments;
    const int64_t blocks_per_head = ceil_div(a->head_dim, STATE_COLUMNS);
    const int64_t num_blocks = a->heads * blocks_per_head;
    const state_step step = step_of(&a->cache, i / num_blocks);
    if (!has_tokens(&step)) return;
    const int64_t block = i % num_blocks;
    const int64_t head = block / blocks_per_head;
    const int64_t first_column = block % blocks_per_head * STATE_COLUMNS;
    const int64_t num_columns = min(STATE_COLUMNS, a->head_dim - first_column);
    const int64_t num_rows = a->state_size;
    const int64_t x_start = head * a->head_dim + first_column;
    const int64_t b_start = a->heads * a->head_dim + head / (a->heads / a->groups) * num_rows;
    const int64_t c_start = b_start + a->groups * num_rows;

    _Alignas(CACHE_LINE) float tentative[num_rows * STATE_COLUMNS];  // holds the state where no page does
    float *target = find_block(&step, step.target, block);
    const float *state = tentative;
    if (step.state_start) state = find_block(&step, step.source, block);
    else memset(tentative, 0, sizeof tentative);
    if (step.state_end == step.state_start && state != target) memcpy(target, state, sizeof tentative);

    float b[num_rows];
    scan_token token = {.b = b};
    for (int64_t position = step.state_start; position < step.chunk_end; position++) {
        const bool is_replayed = position < step.chunk_start;
        read_inputs(token.x, &step, &a->x_and_b, position, x_start, num_columns);
        read_inputs(b, &step, &a->x_and_b, position, b_start, num_rows);
        token.c = is_replayed ? b : row_at(&step, &o->x, position) + c_start;  // without an output, any will do
        time_token(&token, a, &step, head, position);

        float *updated = position < step.state_end ? target : tentative;
        vec read_out[BLOCK_VECTORS];
        scan_block(updated, state, num_rows, &token, read_out);
        state = updated;
        if (is_replayed) continue;
        const float *gates = row_at(&step, &o->z, position) + x_start;
        write_gated(row_at(&step, &o->y, position) + x_start, gates, num_columns, &token, a->skips[head], read_out);
    }
}

// y = each head's outputs, gated by z. x has every x, B and C, and the arguments are `scan_arguments`.
FUNCTION void selective_scan(const op *o) {
    const scan_arguments *a = o->arguments;
    parallel_for(scan_task, o, *a->cache.num_sequences * a->heads * ceil_div(a->head_dim, STATE_COLUMNS));
}

#define SCAN_KERNELS KERNEL(selective_scan)
