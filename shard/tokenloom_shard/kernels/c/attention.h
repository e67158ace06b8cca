// Attention over the paged KV cache.
//
// A query meets its keys in blocks fixed by absolute position, and always as the cache stores them. So it gets the same
// bits whether it is part of a prompt chunk or decoded alone.
#pragma once
#include "activations.h"
#include "kv_cache.h"
#include "matmul.h"

enum {
    BLOCK_KEYS = 256,
    BLOCK_PAGES = BLOCK_KEYS / PAGE_SIZE_TOKENS,
    SPAN_ROWS = 48,  // queries that use a block of keys while it is in the CPU's cache
};

// Consecutive tokens of one sequence, which one task attends.
typedef struct {
    int32_t sequence, first_token, num_tokens;
} span;

typedef struct {
    const op *o;
    const span *spans;
    int64_t num_spans;
} attention_job;

// One query head of one token, part way through its keys.
typedef struct {
    vec total;  // of the weights so far, by key position modulo LANES
    float peak;
    int32_t first_key, end_key;
    const float *bias;  // by key position, or NULL
} query_state;

// Turns a block's scores into weights in place, and rescales what the query has gathered so far to the new peak.
// The query sees keys [first, end) of the block. Whatever lies outside, such as junk past a page's end, is overwritten.
INLINE void weigh_scores(int format, query_state *q, float *scores, int64_t first, int64_t end, float *gathered,
                         int64_t width) {
    for (int64_t i = 0; i < min(first, end); i++) scores[i] = first < end ? -INFINITY : 0;
    if (first >= end) return;
    for (int64_t i = end; i % LANES; i++) scores[i] = -INFINITY;
    vec peaks = splat(q->peak);
    for (int64_t i = 0; i < end; i += LANES) peaks = MAXIMUM(peaks, load(scores + i));
    float peak = max_lanes(peaks);
    if (peak != q->peak) {
        vec shrink = exp2_negative(splat(q->peak - peak));
        for (int64_t i = 0; i < width; i += LANES) store(gathered + i, load(gathered + i) * shrink);
        q->total *= shrink;
        q->peak = peak;
    }
    vec total = q->total;
    for (int64_t i = 0; i < end; i += LANES) {
        vec weights = exp2_negative(load(scores + i) - peak);
        if (HAS_BF16_PAIRS && format == BF16_PAIRS) NARROW_BF16(scores + i / 2, weights);
        else store(scores + i, weights);
        total += weights;
    }
    q->total = total;
}

// A block of one head's keys and values.
typedef struct {
    int64_t start;
    int64_t skipped;  // leading keys, in whole pages, that lie behind the window and may no longer exist
    int64_t page_offsets[BLOCK_PAGES];
    const char *key_panels[BLOCK_KEYS / PANEL];
    const char *const *value_panels;  // of the cache's first frame, to which `page_offsets` are added
} key_block;

// Takes up to TILE_ROWS queries, in order of position, through one block.
INLINE void attend_tile(const paged_attention *c, const key_block *block, int64_t rows, const float *queries,
                        query_state *states, float *gathered, float cap) {
    const int64_t width = padded_dim(c);
    const int64_t skipped = block->skipped;
    int64_t ends[TILE_ROWS];  // of the keys that each row sees
    for (int64_t r = 0; r < rows; r++) ends[r] = max(0, min(BLOCK_KEYS, states[r].end_key - block->start));
    if (!ends[rows - 1]) return;

    _Alignas(CACHE_LINE) float scores[TILE_ROWS][BLOCK_KEYS];
    const matmul keys = {.x = queries, .x_stride = width, .rows = rows,
                         .y = scores[0] + skipped, .y_stride = BLOCK_KEYS,
                         .panels = block->key_panels + skipped / PANEL,
                         .num_panels = ceil_div(ends[rows - 1] - skipped, PANEL),
                         .end = steps(c->format, c->head_dim)};
    multiply(c->format, keys);
    for (int64_t r = 0; r < rows; r++) {
        const int64_t first = states[r].first_key - block->start;
        if (cap)
            for (int64_t i = skipped; i < ends[r]; i += LANES)
                store(scores[r] + i, soft_cap(load(scores[r] + i), cap));
        if (c->bias)
            for (int64_t i = skipped; i < ends[r]; i++) scores[r][i] += states[r].bias[block->start + i] * LOG2_E;
        weigh_scores(c->format, &states[r], scores[r], first, ends[r], gathered + r * width, width);
        ends[r] = steps(c->format, ends[r]);
    }

    // First the keys that all rows see, then each row's own: a later value must not be touched even with weight 0.
    matmul values = {.x = scores[0], .x_stride = BLOCK_KEYS, .rows = rows,
                     .y = gathered, .y_stride = width, .accumulate = true,
                     .panels = block->value_panels, .num_panels = width / PANEL, .page_offsets = block->page_offsets,
                     .begin = steps(c->format, skipped), .end = ends[0]};
    multiply(c->format, values);
    for (int64_t r = 1; r < rows; r++) {
        values.x = scores[r];
        values.y = gathered + r * width;
        values.rows = 1;
        values.begin = ends[0];
        values.end = ends[r];
        if (values.begin < values.end) multiply(c->format, values);
    }
}

// Writes one query head of one token to `query`, scaled for scores in base 2, and gives its state before any key.
INLINE query_state start_query(const op *o, int64_t token, int64_t head, float *query) {
    const paged_attention *c = o->arguments;
    const int64_t dim = c->head_dim;
    const int64_t position = c->positions[token];
    const float *given = o->x.data + token * o->x.stride + head * c->query_step;
    float scale = c->scale * LOG2_E;
    if (c->query_scales) scale *= c->query_scales[position];
    for (int64_t d = 0; d < dim; d++) query[d] = given[d] * scale;
    if (c->format == BF16_PAIRS) to_pairs(query, query, dim);
    query_state state = {
        .total = splat(0),
        .peak = -INFINITY,
        .first_key = c->window ? max(0, position + 1 - c->window) : 0,
        .end_key = c->last_visible[token] + 1,
        .bias = c->bias ? c->bias + (2 * head + 1) * c->context - position : NULL,
    };
    if (c->sinks) {
        state.peak = c->sinks[head] * LOG2_E;
        state.total[0] = 1;
    }
    return state;
}

// Writes the result of one query head of one token to y. `gathered` is padded to whole vectors, and is overwritten.
INLINE void finish_query(const op *o, int64_t token, int64_t head, const query_state *state, float *gathered) {
    const paged_attention *c = o->arguments;
    const int64_t dim = c->head_dim;
    if (c->is_gated) {
        const float *gates = o->x.data + token * o->x.stride + head * c->query_step + dim;
        for (int64_t d = 0; d < dim; d += LANES)
            store(gathered + d, weigh_by_sigmoid(load(gathered + d), load_or(gates, d, dim, 0)));
    }
    float *y = o->y.data + token * o->y.stride + head * dim;
    const float scale = 1 / sum_lanes(state->total);
    for (int64_t d = 0; d < dim; d++) y[d] = gathered[d] * scale;
}

// Looks up those of a block's pages that hold any of the keys from `first_key` to `end_key`.
INLINE void find_pages(const paged_attention *c, key_block *block, int64_t sequence, int64_t kv_head, int64_t first_key,
                       int64_t end_key) {
    const int64_t panel_bytes = steps(c->format, c->head_dim) * step_bytes(c->format);
    block->skipped = max(0, first_key / PAGE_SIZE_TOKENS * PAGE_SIZE_TOKENS - block->start);
    for (int64_t key = block->skipped; key < min(BLOCK_KEYS, end_key - block->start); key += PANEL) {
        const int64_t offset = page_offset(c, sequence, block->start + key, kv_head);
        block->page_offsets[key / PAGE_SIZE_TOKENS] = offset;
        block->key_panels[key / PANEL] = c->data + offset + key % PAGE_SIZE_TOKENS / PANEL * panel_bytes;
    }
}

// Attends one span of tokens, for the query heads that share one key/value head. A row is one such head of one token.
FUNCTION void attend_span(const void *context, int64_t item) {
    const attention_job *job = context;
    const op *o = job->o;
    const paged_attention *c = o->arguments;
    const span s = job->spans[item % job->num_spans];
    const int64_t kv_head = item / job->num_spans;
    const int64_t group = c->heads / c->kv_heads;
    const int64_t rows = s.num_tokens * group;
    const int64_t width = padded_dim(c);

    _Alignas(CACHE_LINE) float queries[rows][width], gathered[rows][width];
    query_state states[rows];
    memset(gathered, 0, sizeof gathered);
    for (int64_t r = 0; r < rows; r++)
        states[r] = start_query(o, s.first_token + r / group, kv_head * group + r % group, queries[r]);

    const int64_t value_panel_bytes = steps(c->format, PAGE_SIZE_TOKENS) * step_bytes(c->format);
    const char *value_panels[width / PANEL];
    for (int64_t p = 0; p < width / PANEL; p++) value_panels[p] = c->data + half_page_bytes(c) + p * value_panel_bytes;

    const int64_t first_key = states[0].first_key;
    const int64_t end_key = states[rows - 1].end_key;
    key_block block = {.start = first_key / BLOCK_KEYS * BLOCK_KEYS, .value_panels = value_panels};
    for (; block.start < end_key; block.start += BLOCK_KEYS) {
        find_pages(c, &block, s.sequence, kv_head, first_key, end_key);
        for (int64_t r = 0; r < rows; r += TILE_ROWS)
            attend_tile(c, &block, min(TILE_ROWS, rows - r), queries[r], states + r, gathered[r], c->cap * LOG2_E);
    }

    for (int64_t r = 0; r < rows; r++)
        finish_query(o, s.first_token + r / group, kv_head * group + r % group, &states[r], gathered[r]);
}

// y = attention of the queries in x over the cache. The arguments are a `paged_attention`.
// Needs scratch for a span per row.
FUNCTION void attend(const op *o) {
    const paged_attention *c = o->arguments;
    const int64_t span_tokens = max(1, SPAN_ROWS / (c->heads / c->kv_heads));
    span *spans = o->scratch;
    attention_job job = {.o = o, .spans = spans};
    for (int32_t s = 0; s < *c->num_sequences; s++)
        for (int32_t token = c->query_starts[s]; token < c->query_starts[s + 1]; token += span_tokens)
            spans[job.num_spans++] = (span){s, token, min(span_tokens, c->query_starts[s + 1] - token)};
    parallel_for(attend_span, &job, job.num_spans * c->kv_heads);
}

#define ATTENTION_KERNELS KERNEL(rotate_and_store) KERNEL(attend)
