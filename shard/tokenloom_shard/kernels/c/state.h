// How a recurrent layer finds a sequence's state, and the inputs that it keeps from one step to the next.
#pragma once
#include "vector.h"

enum { HISTORY_CHANNELS = 128, STATE_COLUMNS = 32 };  // as in `operands/recurrent.py`
enum { ROWS_AHEAD = 4 };  // how early `fetch_ahead` asks for a row

// One layer's `LayerState`, and the step's view of it.
typedef struct {
    float *frames;
    int64_t frame_stride;   // in floats
    const int32_t *places;  // [block][which of the page's frames, offset]
    int64_t num_blocks, replay_room;
    // The rest are as in `Batch`.
    const int32_t *num_sequences, *query_starts, *positions, *page_tables;
    const int32_t *state_sources, *state_targets, *state_starts, *state_ends;
} state_cache;

// What a step does to one sequence. Positions count from the sequence's first token.
typedef struct {
    const state_cache *cache;
    const int32_t *source, *target;  // the frames of each page
    int64_t first_row;               // of the chunk, in the batch
    int64_t chunk_start, chunk_end, state_start, state_end;
} state_step;

// A matrix of the step's inputs, and where its earlier rows are kept. See `History` in `operands/recurrent.py`.
typedef struct {
    matrix rows;
    int64_t first_input_block, lookback, first_block;
} history;

INLINE state_step step_of(const state_cache *cache, int64_t sequence) {
    const int64_t first_row = cache->query_starts[sequence];
    const int64_t num_rows = cache->query_starts[sequence + 1] - first_row;
    const int64_t chunk_start = num_rows ? cache->positions[first_row] : 0;
    return (state_step){
        .cache = cache,
        .source = cache->page_tables + cache->state_sources[sequence],
        .target = cache->page_tables + cache->state_targets[sequence],
        .first_row = first_row,
        .chunk_start = chunk_start,
        .chunk_end = chunk_start + num_rows,
        .state_start = cache->state_starts[sequence],
        .state_end = cache->state_ends[sequence],
    };
}

// A sequence without any is padding, and nothing else in its step is valid.
INLINE bool has_tokens(const state_step *step) { return step->chunk_end > step->chunk_start; }

// `page` is the step's source or its target.
INLINE float *find_block(const state_step *step, const int32_t *page, int64_t block) {
    const int32_t *place = step->cache->places + 2 * block;
    return step->cache->frames + page[place[0]] * step->cache->frame_stride + place[1];
}

// The row of a matrix that belongs to a position in the chunk.
INLINE float *row_at(const state_step *step, const matrix *rows, int64_t position) {
    return rows->data + (step->first_row + position - step->chunk_start) * rows->stride;
}

// Starts to fetch some columns of a later row in the chunk. Rows lie too far apart for the CPU to foresee them.
INLINE void fetch_ahead(const state_step *step, const matrix *rows, int64_t position, int64_t first, int64_t count) {
    const int64_t later = position + ROWS_AHEAD;
    if (later < step->chunk_start || later >= step->chunk_end) return;
    for (int64_t column = first; column < first + count; column += CACHE_LINE / sizeof(float))
        __builtin_prefetch(row_at(step, rows, later) + column);
}

// Where the inputs of one slice of the channels are saved at a position.
INLINE float *find_saved(const state_step *step, const history *inputs, int64_t position, int64_t slice) {
    float *block = find_block(step, step->target, step->cache->num_blocks + inputs->first_input_block + slice);
    return block + position % step->cache->replay_room * HISTORY_CHANNELS;
}

// Where a channel's input at a position lies: in the chunk, among the saved inputs, in the source's window, or among
// zeros before the first token. The next channels follow it, up to a multiple of HISTORY_CHANNELS.
INLINE const float *find_input(const state_step *step, const history *inputs, int64_t position, int64_t channel) {
    static const float zeros[HISTORY_CHANNELS];
    if (position >= step->chunk_start) return row_at(step, &inputs->rows, position) + channel;
    if (position < 0) return zeros;
    const int64_t slice = channel / HISTORY_CHANNELS;
    const int64_t within = channel % HISTORY_CHANNELS;
    if (position >= step->state_start) return find_saved(step, inputs, position, slice) + within;
    const float *window = find_block(step, step->source, inputs->first_block + slice);
    return window + (position - step->state_start + inputs->lookback) * HISTORY_CHANNELS + within;
}

// Copies the inputs of `count` channels, from `first` on, at a position from the state's start to the chunk's end.
INLINE void read_inputs(float *to, const state_step *step, const history *inputs, int64_t position, int64_t first,
                        int64_t count) {
    for (int64_t done = 0; done < count;) {
        const int64_t channel = first + done;
        const int64_t together = min(count - done, HISTORY_CHANNELS - channel % HISTORY_CHANNELS);
        memcpy(to + done, find_input(step, inputs, position, channel), together * sizeof(float));
        done += together;
    }
}

INLINE int64_t count_slices(const history *inputs) { return ceil_div(inputs->rows.width, HISTORY_CHANNELS); }

// Keeps one slice of the channels for the next step. This overwrites what `find_input` finds, so it must come last.
INLINE void keep_slice(const state_step *step, const history *inputs, int64_t slice) {
    const int64_t channel = slice * HISTORY_CHANNELS;
    const int64_t count = min(HISTORY_CHANNELS, inputs->rows.width - channel);
    for (int64_t row = 0; row < inputs->lookback; row++) {  // within one page, rows move only towards the start
        float *to = find_block(step, step->target, inputs->first_block + slice) + row * HISTORY_CHANNELS;
        const int64_t position = step->state_end - inputs->lookback + row;
        memmove(to, find_input(step, inputs, position, channel), count * sizeof(float));
        memset(to + count, 0, (HISTORY_CHANNELS - count) * sizeof(float));
    }
    for (int64_t position = max(step->state_end, step->chunk_start); position < step->chunk_end; position++) {
        const float *from = row_at(step, &inputs->rows, position) + channel;
        memcpy(find_saved(step, inputs, position, slice), from, count * sizeof(float));
    }
}

typedef struct {
    state_cache cache;
    history inputs;
} keep_arguments;

FUNCTION void keep_task(const void *context, int64_t i) {
    const keep_arguments *a = context;
    const state_step step = step_of(&a->cache, i / count_slices(&a->inputs));
    if (has_tokens(&step)) keep_slice(&step, &a->inputs, i % count_slices(&a->inputs));
}

// Keeps the inputs that each sequence's next step may need. In plain decoding there are often none.
FUNCTION void keep_inputs(const op *o) {
    const keep_arguments *a = o->arguments;
    const int64_t num_sequences = *a->cache.num_sequences;
    bool has_work = a->inputs.lookback > 0;
    for (int64_t sequence = 0; sequence < num_sequences; sequence++) {
        const state_step step = step_of(&a->cache, sequence);
        has_work |= step.state_end < step.chunk_end;
    }
    if (has_work) parallel_for(keep_task, a, num_sequences * count_slices(&a->inputs));
}
