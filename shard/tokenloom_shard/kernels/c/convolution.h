// The short causal convolution, which treats each channel by itself.
#pragma once
#include "activations.h"
#include "state.h"

typedef struct {
    state_cache cache;
    history inputs;
    const float *weights;  // [tap][channel], the oldest tap first
    const float *bias;     // or NULL
    int64_t has_silu;
} convolution_arguments;

// One token, in `count` channels from `first` on.
INLINE void convolve_row(const op *o, const state_step *step, int64_t position, int64_t first, int64_t count) {
    const convolution_arguments *a = o->arguments;
    const history *inputs = &a->inputs;
    vec sums[HISTORY_CHANNELS / LANES];
    for (int64_t c = 0; c < count; c += LANES)
        sums[c / LANES] = a->bias ? load_or(a->bias + first, c, count, 0) : splat(0);
    for (int64_t tap = 0; tap <= inputs->lookback; tap++) {
        const float *x = find_input(step, inputs, position - inputs->lookback + tap, first);
        const float *weights = a->weights + tap * inputs->rows.width + first;
        for (int64_t c = 0; c < count; c += LANES)
            sums[c / LANES] = FMA(load_or(weights, c, count, 0), load_or(x, c, count, 0), sums[c / LANES]);
    }
    float *y = row_at(step, &o->y, position) + first;
    for (int64_t c = 0; c < count; c += LANES) store(y + c, a->has_silu ? silu(sums[c / LANES]) : sums[c / LANES]);
}

// One sequence's chunk, in one slice of the channels.
FUNCTION void convolve_slice(const void *context, int64_t i) {
    const op *o = context;
    const convolution_arguments *a = o->arguments;
    const history *inputs = &a->inputs;
    const state_step step = step_of(&a->cache, i / count_slices(inputs));
    if (!has_tokens(&step)) return;
    const int64_t slice = i % count_slices(inputs);
    const int64_t first = slice * HISTORY_CHANNELS;
    const int64_t count = min(HISTORY_CHANNELS, inputs->rows.width - first);

    for (int64_t position = step.chunk_start; position < step.chunk_end; position++) {
        fetch_ahead(&step, &inputs->rows, position, first, count);
        fetch_ahead(&step, &o->y, position, first, count);
        // With a constant count, the compiler drops all care for a last vector that is not full.
        if (count == HISTORY_CHANNELS) convolve_row(o, &step, position, first, HISTORY_CHANNELS);
        else convolve_row(o, &step, position, first, count);
    }
    keep_slice(&step, inputs, slice);
}

// y = the convolution of the inputs. Its rows must have room for whole vectors.
FUNCTION void convolve(const op *o) {
    const convolution_arguments *a = o->arguments;
    parallel_for(convolve_slice, o, *a->cache.num_sequences * count_slices(&a->inputs));
}
