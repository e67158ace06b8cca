// Attention over a cache of latents. See `LatentAttention` in `operands/latent.py`.
//
// A frame holds each entry once, as attention's values lie: [panel of dimensions][token][dimension]. So for the scores
// the roles are swapped: entries are the matmul's rows, and the queries are its panels. In 8 bits, the entries are
// followed by the scales of their latents, and then by those of their rotary keys.
//
// All heads read the same entries, so one decoding sequence would be one task. Instead a task takes some queries
// through one block of keys, from a fresh state, and a query's blocks are then merged in order. Blocks are fixed by
// position, so it gets the same bits whether it is part of a prompt chunk or decoded alone.
#pragma once
#include "attention.h"
#include "heads.h"

enum {
    LATENT_ROWS = 64,   // the queries of a task, which are whole panels. A row is one head of one token
    LATENT_TASKS = 64,  // in a wave, which run before their results are merged
};

typedef struct {
    paged_attention multi_query;  // first, so that `arguments` points to it too
    matrix queries, entries;
    // Scratch: LATENT_ROWS rows for each task of a wave, and as many for the results that are being merged.
    // A row is a sum of latents in whole panels, and then a `partial_weights`.
    matrix partials;
    const float *gains;
    int64_t latent_dim, plain_dim, is_interleaved;
} latent_attention;

typedef struct {
    float peak, total;
} partial_weights;

// Consecutive rows of one sequence, and one block of its keys.
typedef struct {
    int64_t sequence, first_row, num_rows, first_key;
} latent_task;

typedef struct {
    const op *o;
    latent_task tasks[LATENT_TASKS];
    int64_t num_tasks;
} latent_wave;

INLINE int64_t latent_width(const latent_attention *a) { return ceil_div(a->latent_dim, PANEL) * PANEL; }

INLINE int64_t entry_panel_bytes(int format) { return steps(format, PAGE_SIZE_TOKENS) * step_bytes(format); }

INLINE int64_t row_end_key(const paged_attention *c, int64_t row) { return c->last_visible[row / c->heads] + 1; }

INLINE float *find_partial(const latent_attention *a, int64_t task, int64_t row) {
    return a->partials.data + (task * LATENT_ROWS + row) * a->partials.stride;
}

// Rotates the rotary dimensions of a query or a key, by the position of `token`.
INLINE void rotate_pairs(const latent_attention *a, int64_t token, float *restrict y, const float *x) {
    const paged_attention *c = &a->multi_query;
    const int64_t half = c->rotary_dim / 2;
    const float *cos = c->rotary + c->position_ids[0][token] * c->rotary_dim;
    const float *sin = cos + half;
    for (int64_t i = 0; i < half; i++) {
        const float low = x[a->is_interleaved ? 2 * i : i];
        const float high = x[a->is_interleaved ? 2 * i + 1 : i + half];
        y[i] = low * cos[i] - high * sin[i];
        y[i + half] = high * cos[i] + low * sin[i];
    }
}

// In BF16_PAIRS an even token zeroes its partner, which is multiplied by 0 and must not be junk.
INLINE void write_entry(int format, char *frame, int64_t token, const float *entry, int64_t width) {
    for (int64_t d = 0; d < width; d++) {
        const int64_t index = packed_index(format, PAGE_SIZE_TOKENS, token, d);
        write_element(format, frame, index, entry[d]);
        if (format == BF16_PAIRS && token % 2 == 0) write_element(format, frame, index + 1, 0);
    }
}

// Gives one token of a frame as a row of a matmul's x: in floats, or for BF16_PAIRS in pairs of dimensions.
INLINE void read_entry(int format, const char *frame, int64_t token, float *entry, int64_t width) {
    const char *at = frame + (format == BF16_PAIRS ? token / 2 : token) * step_bytes(format);
    for (int64_t d = 0; d < width; d += PANEL, at += entry_panel_bytes(format))
        UNROLL for (int half = 0; half < 2; half++) {
            vec v;
            if (format == BF16) v = half ? high_bf16(load(at)) : low_bf16(load(at));
            else if (format == F16) v = (vec)WIDEN_F16(at + half * 2 * LANES);
            else v = load(at + half * sizeof(vec));
            const int64_t i = d + half * LANES;
            if (format == BF16_PAIRS) NARROW_BF16(entry + i / 2, token % 2 ? high_bf16(v) : low_bf16(v));
            else store(entry + i, v);
        }
}

// The same as `write_entry` for 8 bits.
INLINE void write_entry_codes(const latent_attention *a, char *frame, int64_t token, const float *entry) {
    const paged_attention *c = &a->multi_query;
    uint8_t codes[padded_dim(c) + LANES];
    memset(codes, 0, sizeof codes);
    float *scales = scales_after(c, frame) + token;
    scales[0] = to_cache_codes(c->format, codes, entry, a->latent_dim);
    scales[PAGE_SIZE_TOKENS] = to_cache_codes(c->format, codes + a->latent_dim, entry + a->latent_dim, c->rotary_dim);
    store_value_codes(c, token, frame, codes);
}

// The same as `read_entry` for 8 bits.
INLINE void read_entry_codes(const latent_attention *a, const char *frame, int64_t token, float *entry) {
    const paged_attention *c = &a->multi_query;
    const char *at = frame + token * PANEL;
    for (int64_t d = 0; d < c->head_dim; d += PANEL, at += entry_panel_bytes(c->format))
        UNROLL for (int half = 0; half < 2; half++)
            store(entry + d + half * LANES, widen_cache_codes(c->format, at, half));
    const float latent_scale = scales_after(c, frame)[token];
    const float key_scale = scales_after(c, frame)[PAGE_SIZE_TOKENS + token];
    for (int64_t d = 0; d < a->latent_dim; d++) entry[d] *= latent_scale;
    for (int64_t d = a->latent_dim; d < c->head_dim; d++) entry[d] *= key_scale;
}

// The rows of one page share the CPU's cache lines, and even words, so the task of the first takes them all.
FUNCTION void store_latent_page(const void *context, int64_t row) {
    const op *o = context;
    const latent_attention *a = o->arguments;
    const paged_attention *c = &a->multi_query;
    if (continues_page(c, row)) return;
    const int64_t width = padded_dim(c);
    char *frame = c->data + page_offset(c, c->sequence_indices[row], c->positions[row], 0);
    float entry[width];
    memset(entry, 0, sizeof entry);
    do {
        const float *given = a->entries.data + row * a->entries.stride;
        rms_norm(entry, given, a->gains, a->latent_dim, c->epsilon);
        rotate_pairs(a, row, entry + a->latent_dim, given + a->latent_dim);
        const int64_t token = c->positions[row] % PAGE_SIZE_TOKENS;
        if (is_cache_codes(c->format)) write_entry_codes(a, frame, token, entry);
        else write_entry(c->format, frame, token, entry, width);
        row++;
    } while (row < *o->rows && continues_page(c, row));
}

// Lays out a task's queries as panels of `depth` steps, scaled for scores in base 2.
INLINE void pack_queries(const op *o, const latent_task *task, float *panels, int64_t depth) {
    const latent_attention *a = o->arguments;
    const paged_attention *c = &a->multi_query;
    if (task->num_rows % PANEL)
        memset(panels + task->num_rows / PANEL * depth * PANEL, 0, depth * PANEL * sizeof(float));
    float query[padded_dim(c)];
    for (int64_t r = 0; r < task->num_rows; r++) {
        const int64_t token = (task->first_row + r) / c->heads;
        const int64_t head = (task->first_row + r) % c->heads;
        const float *given = a->queries.data + token * a->queries.stride + head * (a->plain_dim + c->rotary_dim);
        memcpy(query, o->x.data + token * o->x.stride + head * a->latent_dim, a->latent_dim * sizeof(float));
        rotate_pairs(a, token, query + a->latent_dim, given + a->plain_dim);
        float scale = c->scale * LOG2_E;
        if (c->query_scales) scale *= c->query_scales[c->positions[token]];
        for (int64_t d = 0; d < c->head_dim; d++) query[d] *= scale;
        if (c->format == BF16_PAIRS) to_pairs(query, query, c->head_dim);
        float *column = panels + r / PANEL * depth * PANEL + r % PANEL;
        for (int64_t k = 0; k < depth; k++) memcpy(column + k * PANEL, query + k, sizeof(float));
    }
}

// Scores a task's queries against the first `num_keys` of its block, whose pages lie at these offsets in the cache.
INLINE void score_entries(const op *o, const latent_task *task, const int64_t *page_offsets, int64_t num_keys,
                          float scores[][BLOCK_KEYS]) {
    const paged_attention *c = o->arguments;
    const int query_format = c->format == BF16_PAIRS ? BF16_PAIRS : F32;
    const int64_t depth = steps(query_format, c->head_dim);
    const int64_t width = padded_dim(c);
    _Alignas(CACHE_LINE) float queries[LATENT_ROWS * depth], entries[TILE_ROWS][width], sums[TILE_ROWS][LATENT_ROWS];
    pack_queries(o, task, queries, depth);
    for (int64_t first = 0; first < num_keys; first += TILE_ROWS) {
        const matmul t = {.x = entries[0], .x_stride = width, .rows = min(TILE_ROWS, num_keys - first),
                          .y = sums[0], .y_stride = LATENT_ROWS,
                          .num_panels = ceil_div(task->num_rows, PANEL), .end = depth};
        for (int64_t i = 0; i < t.rows; i++) {
            const char *frame = c->data + page_offsets[(first + i) / PAGE_SIZE_TOKENS];
            const int64_t token = (first + i) % PAGE_SIZE_TOKENS;
            if (is_cache_codes(c->format)) read_entry_codes(o->arguments, frame, token, entries[i]);
            else read_entry(c->format, frame, token, entries[i], width);
        }
        multiply_from(query_format, t, (const char *)queries, depth * step_bytes(query_format));
        for (int64_t r = 0; r < task->num_rows; r++)
            for (int64_t i = 0; i < t.rows; i++) scores[r][first + i] = sums[i][r];
    }
}

// Writes the partial result of each row of a task that sees any of its block.
FUNCTION void attend_latent_block(const void *context, int64_t index) {
    const latent_wave *wave = context;
    const latent_task *task = &wave->tasks[index];
    const op *o = wave->o;
    const latent_attention *a = o->arguments;
    const paged_attention *c = &a->multi_query;
    const int64_t width = latent_width(a);

    const int64_t num_keys = min(BLOCK_KEYS, row_end_key(c, task->first_row + task->num_rows - 1) - task->first_key);
    int64_t page_offsets[BLOCK_PAGES];
    for (int64_t key = 0; key < num_keys; key += PAGE_SIZE_TOKENS)
        page_offsets[key / PAGE_SIZE_TOKENS] = page_offset(c, task->sequence, task->first_key + key, 0);
    _Alignas(CACHE_LINE) float scores[LATENT_ROWS][BLOCK_KEYS];
    score_entries(o, task, page_offsets, num_keys, scores);

    // A tile stays within one token, since a later latent must not be touched even with weight 0.
    for (int64_t first = 0, rows; first < task->num_rows; first += rows) {
        const int64_t row = task->first_row + first;
        rows = min(TILE_ROWS, min(task->num_rows - first, c->heads - row % c->heads));
        const int64_t end = min(BLOCK_KEYS, row_end_key(c, row) - task->first_key);
        if (end <= 0) continue;
        for (int64_t r = first; r < first + rows; r++) {
            query_state state = {.total = splat(0), .peak = -INFINITY};
            weigh_scores(c->format, &state, scores[r], 0, end, NULL, 0);
            scale_by_token(c, KEYS, scores[r], page_offsets, 0, end);  // the latents' scales lie where keys' do
            *(partial_weights *)(find_partial(a, index, r) + width) =
                (partial_weights){state.peak, sum_lanes(state.total)};
        }
        const matmul values = {.x = scores[first], .x_stride = BLOCK_KEYS, .rows = rows,
                               .y = find_partial(a, index, first), .y_stride = a->partials.stride,
                               .num_panels = width / PANEL, .page_offsets = page_offsets, .end = steps(c->format, end)};
        multiply_from(c->format, values, c->data, entry_panel_bytes(c->format));
    }
}

// Adds one partial result to another, under the higher of their peaks.
INLINE void merge_partial(float *restrict merged, const float *own, int64_t width) {
    partial_weights *ours = (partial_weights *)(merged + width);
    const partial_weights *theirs = (const partial_weights *)(own + width);
    const float peak = ours->peak > theirs->peak ? ours->peak : theirs->peak;
    const vec our_scale = exp2_negative(splat(ours->peak - peak));
    const vec their_scale = exp2_negative(splat(theirs->peak - peak));
    for (int64_t i = 0; i < width; i += LANES)
        store(merged + i, FMA(load(own + i), their_scale, load(merged + i) * our_scale));
    *ours = (partial_weights){peak, ours->total * our_scale[0] + theirs->total * their_scale[0]};
}

// Goes through row r of each of the wave's tasks. What it has merged when the wave ends is kept for the next wave.
FUNCTION void merge_latent_row(const void *context, int64_t r) {
    const latent_wave *wave = context;
    const op *o = wave->o;
    const latent_attention *a = o->arguments;
    const paged_attention *c = &a->multi_query;
    const int64_t width = latent_width(a);
    float *merged = find_partial(a, LATENT_TASKS, r);
    for (int64_t index = 0; index < wave->num_tasks; index++) {
        const latent_task *task = &wave->tasks[index];
        const int64_t row = task->first_row + r;
        if (r >= task->num_rows || task->first_key >= row_end_key(c, row)) continue;
        const float *own = find_partial(a, index, r);
        if (task->first_key) merge_partial(merged, own, width);
        else memcpy(merged, own, width * sizeof(float) + sizeof(partial_weights));
        if (task->first_key + BLOCK_KEYS < row_end_key(c, row)) continue;

        float *y = o->y.data + row / c->heads * o->y.stride + row % c->heads * a->latent_dim;
        const float scale = 1 / ((const partial_weights *)(merged + width))->total;
        for (int64_t d = 0; d < a->latent_dim; d++) y[d] = merged[d] * scale;
    }
}

INLINE void run_latent_wave(latent_wave *wave) {
    parallel_for(attend_latent_block, wave, wave->num_tasks);
    parallel_for(merge_latent_row, wave, LATENT_ROWS);
    wave->num_tasks = 0;
}

// Stores the entries in the cache, and writes to y each head's weighted sum of the latents there.
// x holds the absorbed queries, and `arguments` is a `latent_attention`.
FUNCTION void attend_latents(const op *o) {
    const paged_attention *c = o->arguments;
    parallel_for(store_latent_page, o, *o->rows);
    latent_wave wave = {.o = o};
    for (int64_t s = 0; s < *c->num_sequences; s++) {
        const int64_t end_row = c->query_starts[s + 1] * c->heads;
        for (int64_t row = c->query_starts[s] * c->heads; row < end_row; row += LATENT_ROWS) {
            const int64_t num_rows = min(LATENT_ROWS, end_row - row);
            for (int64_t key = 0; key < row_end_key(c, row + num_rows - 1); key += BLOCK_KEYS) {
                if (wave.num_tasks == LATENT_TASKS) run_latent_wave(&wave);
                wave.tasks[wave.num_tasks++] = (latent_task){s, row, num_rows, key};
            }
        }
    }
    run_latent_wave(&wave);
}

#define LATENT_KERNELS KERNEL(multiply_heads) KERNEL(attend_latents)
