// The gated delta rule.
//
// A head's state S has a row for each dimension of a key and a column for each of a value. A token does
//
//     change = strength * (value - decay * key·S)
//     output = decay * query·S + (query·key) * change
//     S      = decay * S + key ⊗ change
//
// Columns are independent, so S lies in panels, each of which stays in L1 for a run of tokens. The pass that applies
// one token's change also multiplies the new S by the next token's key and query, so that a token costs one pass.
#pragma once
#include "activations.h"
#include "state.h"

enum { RUN_TOKENS = 32 };  // that are prepared at once
#define L2_EPSILON 1e-6f

typedef struct {
    state_cache cache;
    history keys_values, gates;
    const float *decay_rates, *time_biases;
    int64_t key_heads, value_heads, key_dim, value_dim;
} delta_arguments;

// One token's inputs to one head, ready for the recurrence.
typedef struct {
    float *query, *key, *value;
    float decay, strength, overlap;  // the last is query·key
} delta_token;

// One panel's columns of key·S and of query·S.
typedef struct {
    vec by_key[2], by_query[2];
} readout;

INLINE void scale_to_length(float *x, int64_t count, float length) {
    const float scale = length / sqrtf(dot(x, x, count) + L2_EPSILON);
    for (int64_t i = 0; i < count; i++) x[i] *= scale;
}

// Fills in a token whose pointers are set. One that is replayed has no output, and gets a query of zeros.
INLINE void prepare_token(delta_token *token, const op *o, const state_step *step, int64_t head, int64_t position) {
    const delta_arguments *a = o->arguments;
    const int64_t key_dim = a->key_dim;
    const int64_t key_start = head / (a->value_heads / a->key_heads) * key_dim;
    const int64_t value_start = a->key_heads * key_dim + head * a->value_dim;
    fetch_ahead(step, &o->x, position, key_start, key_dim);
    fetch_ahead(step, &a->keys_values.rows, position, key_start, key_dim);
    fetch_ahead(step, &a->keys_values.rows, position, value_start, a->value_dim);
    fetch_ahead(step, &o->y, position, head * a->value_dim, a->value_dim);
    if (position < step->chunk_start) memset(token->query, 0, key_dim * sizeof(float));
    else memcpy(token->query, row_at(step, &o->x, position) + key_start, key_dim * sizeof(float));
    read_inputs(token->key, step, &a->keys_values, position, key_start, key_dim);
    read_inputs(token->value, step, &a->keys_values, position, value_start, a->value_dim);
    scale_to_length(token->query, key_dim, 1 / sqrtf(key_dim));
    scale_to_length(token->key, key_dim, 1);
    token->overlap = dot(token->query, token->key, key_dim);

    const float strength = *find_input(step, &a->gates, position, head);
    const float time = *find_input(step, &a->gates, position, a->value_heads + head);
    token->strength = 1 / (1 + expf(-strength));
    token->decay = decay_over(softplus(time + a->time_biases[head]), a->decay_rates[head]);
}

// One pass over a panel. It applies a token's change if there is a `token`, and reads out for `next` if there is one.
// Meanwhile it fetches half a panel from `ahead` on, since a decoding step is bound by memory.
INLINE readout pass_over(float *to, const float *from, int64_t num_rows, const delta_token *token, const vec *change,
                         const delta_token *next, const float *ahead) {
    readout sums = {0};
    // A store could change anything, as far as the compiler knows, so all is read into variables before it.
    const delta_token applied = token ? *token : (delta_token){0};
    const delta_token coming = next ? *next : (delta_token){0};
    _Pragma("GCC unroll 4") for (int64_t row = 0; row < num_rows; row++) {
        if (!token || !next) __builtin_prefetch(ahead + row * LANES, 0, 2);
        const vec key = splat(token ? applied.key[row] : 0);
        const vec next_key = splat(next ? coming.key[row] : 0);
        const vec next_query = splat(next ? coming.query[row] : 0);
        UNROLL for (int half = 0; half < 2; half++) {
            const int64_t at = row * PANEL + half * LANES;
            vec state = load(from + at);
            if (token) {
                state = FMA(key, change[half], state * applied.decay);
                store(to + at, state);
            }
            if (next) {
                sums.by_key[half] = FMA(next_key, state, sums.by_key[half]);
                sums.by_query[half] = FMA(next_query, state, sums.by_query[half]);
            }
        }
    }
    return sums;
}

// Where a panel of one head's state lies in a page. A block holds its columns as [panel][row][column].
INLINE float *find_state(const delta_arguments *a, const state_step *step, const int32_t *page, int64_t head,
                         int64_t column) {
    const int64_t block = head * ceil_div(a->value_dim, STATE_COLUMNS) + column / STATE_COLUMNS;
    return find_block(step, page, block) + column % STATE_COLUMNS * a->key_dim;
}

// Takes one panel through the tokens from position `start` to `end`. `tentative` holds it where no page does.
INLINE void run_panel(const op *o, const state_step *step, int64_t head, int64_t column, const delta_token *tokens,
                      int64_t start, int64_t end, float *tentative) {
    const delta_arguments *a = o->arguments;
    const int64_t num_rows = a->key_dim;
    const int64_t panel_bytes = num_rows * PANEL * sizeof(float);
    float *target = find_state(a, step, step->target, head, column);
    const float *state = start <= step->state_end ? target : tentative;
    if (start == step->state_start) {
        state = start ? find_state(a, step, step->source, head, column) : memset(tentative, 0, panel_bytes);
        if (start == step->state_end && state != target) memcpy(target, state, panel_bytes);
    }

    const float *ahead = state;  // the panel that this thread is likely to take next
    if (column + PANEL < a->value_dim) ahead = find_state(a, step, step->source, head, column + PANEL);
    else if (head + 1 < a->value_heads) ahead = find_state(a, step, step->source, head + 1, 0);

    readout sums = pass_over(NULL, state, num_rows, NULL, NULL, tokens, ahead);
    for (int64_t position = start; position < end; position++) {
        const delta_token *token = tokens + (position - start);
        vec change[2], output[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const vec value = load(token->value + column + half * LANES);
            change[half] = (value - sums.by_key[half] * token->decay) * token->strength;
            output[half] = FMA(splat(token->overlap), change[half], sums.by_query[half] * token->decay);
        }
        if (position >= step->chunk_start) {
            float *y = row_at(step, &o->y, position) + head * a->value_dim + column;
            if (column + PANEL <= a->value_dim) memcpy(y, output, sizeof output);
            else if (column < a->value_dim) memcpy(y, output, (a->value_dim - column) * sizeof(float));
        }

        float *updated = position < step->state_end ? target : tentative;
        if (position + 1 < end) sums = pass_over(updated, state, num_rows, token, change, token + 1, NULL);
        else if (end < step->chunk_end || updated == target)  // otherwise nobody would read it
            pass_over(updated, state, num_rows, token, change, NULL, ahead + num_rows * LANES);
        state = updated;
    }
}

// One sequence's tokens, the replayed ones first, through one head.
FUNCTION void delta_head(const void *context, int64_t i) {
    const op *o = context;
    const delta_arguments *a = o->arguments;
    const state_step step = step_of(&a->cache, i / a->value_heads);
    if (!has_tokens(&step)) return;
    const int64_t head = i % a->value_heads;
    const int64_t num_columns = ceil_div(a->value_dim, STATE_COLUMNS) * STATE_COLUMNS;
    _Alignas(CACHE_LINE) float tentative[num_columns * a->key_dim];
    _Alignas(CACHE_LINE) float queries[RUN_TOKENS][a->key_dim], keys[RUN_TOKENS][a->key_dim];
    _Alignas(CACHE_LINE) float values[RUN_TOKENS][num_columns];
    delta_token tokens[RUN_TOKENS];

    for (int64_t start = step.state_start; start < step.chunk_end; start += RUN_TOKENS) {
        const int64_t end = min(start + RUN_TOKENS, step.chunk_end);
        for (int64_t t = 0; t < end - start; t++) {
            tokens[t] = (delta_token){.query = queries[t], .key = keys[t], .value = values[t]};
            for (int64_t column = a->value_dim; column < num_columns; column++) values[t][column] = 0;
            prepare_token(tokens + t, o, &step, head, start + t);
        }
        for (int64_t column = 0; column < num_columns; column += PANEL)
            run_panel(o, &step, head, column, tokens, start, end, tentative + column * a->key_dim);
    }
}

// y = each head's outputs, for the queries x.
FUNCTION void delta_rule(const op *o) {
    const delta_arguments *a = o->arguments;
    parallel_for(delta_head, o, *a->cache.num_sequences * a->value_heads);
}
