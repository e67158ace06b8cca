// Attention's arithmetic: taking a few queries through one block of the paged KV cache.
//
// A query meets its keys in blocks fixed by absolute position, and always as the cache stores them. So it gets the same
// bits whether it is part of a prompt chunk, decoded alone, or in a tile with the queries of other sequences.
#pragma once
#include "activations.h"
#include "kv_cache.h"
#include "matmul.h"

enum {
    BLOCK_KEYS = 256,
    BLOCK_PAGES = BLOCK_KEYS / PAGE_SIZE_TOKENS,
    FEW_ROWS = 3,
};

// A block of one sequence's and one head's keys and values.
typedef struct {
    int64_t sequence, start;
    int64_t skipped;  // leading keys, in whole pages, that lie behind the window and may no longer exist
    int64_t page_offsets[BLOCK_PAGES];
    const char *key_panels[BLOCK_KEYS / PANEL];
    const char *const *value_panels;  // of the cache's first frame, to which `page_offsets` are added
} key_block;

// One query head of one token, part way through its keys.
typedef struct {
    vec total;  // of the weights so far, by key position modulo LANES
    float peak;
    int32_t first_key, end_key;
    const float *bias;       // by key position, or NULL
    const key_block *block;  // that it has reached, which all the queries of its sequence point to
} query_state;

// Turns a block's scores into weights in place, and rescales what the query has gathered so far to the new peak.
// The query sees keys [first, end) of the block. Whatever lies outside, such as junk past a page's end, is overwritten.
INLINE void weigh_scores(int format, query_state *q, float *scores, int64_t first, int64_t end, float *gathered,
                         int64_t width) {
    for (int64_t i = 0; i < first; i++) scores[i] = -INFINITY;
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

// Gives the end of the keys that a query sees in its block, or 0 if it sees none.
INLINE int64_t visible_end(const query_state *q) {
    const int64_t start = q->block->start;
    return q->first_key < start + BLOCK_KEYS ? max(0, min(BLOCK_KEYS, q->end_key - start)) : 0;
}

// Gives the end of the keys that two queries both see in their blocks, and find in the same frames. It may be 0.
INLINE int64_t common_end(const query_state *a, const query_state *b) {
    const int64_t end = min(visible_end(a), visible_end(b));
    if (!end || a->block == b->block) return end;
    if (a->block->skipped != b->block->skipped) return 0;
    int64_t key = a->block->skipped;
    for (int64_t page = key / PAGE_SIZE_TOKENS; key < end; page++, key += PAGE_SIZE_TOKENS)
        if (a->block->page_offsets[page] != b->block->page_offsets[page]) break;
    return key > a->block->skipped ? min(key, end) : 0;
}

// Consecutive rows of a tile, and keys that are read once for all of them.
typedef struct {
    int64_t first_row, rows, begin, end;
} patch;

// Covers the keys that each row sees, in their order, and no others: a later value must not be touched even with
// weight 0. Returns the number of patches, which is less than twice that of the rows.
INLINE int64_t cut_into_patches(patch *patches, const query_state *states, int64_t rows) {
    int64_t covered[TILE_ROWS], common[TILE_ROWS];  // the second is with the next row
    for (int64_t r = 0; r < rows; r++) {
        covered[r] = states[r].block->skipped;
        common[r] = r + 1 < rows ? common_end(&states[r], &states[r + 1]) : 0;
    }
    int64_t count = 0;
    for (int64_t r = 0; r < rows; r++)
        while (covered[r] < visible_end(&states[r])) {
            patch p = {.first_row = r, .rows = 1, .begin = covered[r], .end = visible_end(&states[r])};
            for (; common[r + p.rows - 1] > p.begin; p.rows++) p.end = min(p.end, common[r + p.rows - 1]);
            for (int64_t i = 0; i < p.rows; i++) covered[r + i] = p.end;
            patches[count++] = p;
        }
    return count;
}

// Scores the panels of keys that begin within a patch. The rows of `queries` and `scores` are the patch's.
// With few rows memory sets the pace, so the values are fetched meanwhile.
INLINE void score_patch(const paged_attention *c, patch p, const key_block *block, const float *queries,
                        float *scores) {
    const int64_t first_panel = ceil_div(p.begin, PANEL);
    const matmul keys = {.x = queries, .x_stride = padded_dim(c), .rows = p.rows,
                         .y = scores + first_panel * PANEL, .y_stride = BLOCK_KEYS,
                         .panels = block->key_panels + first_panel, .num_panels = ceil_div(p.end, PANEL) - first_panel,
                         .end = steps(c->format, c->head_dim),
                         .ahead_distance = p.rows <= FEW_ROWS ? half_page_bytes(c) : 0};
    multiply(c->format, keys);
}

// Adds a patch's values, by their weights, to what its rows have gathered.
INLINE void gather_patch(const paged_attention *c, patch p, const key_block *block, const float *weights,
                         float *gathered) {
    const int64_t width = padded_dim(c);
    const matmul values = {.x = weights, .x_stride = BLOCK_KEYS, .rows = p.rows,
                           .y = gathered, .y_stride = width, .accumulate = true,
                           .panels = block->value_panels, .num_panels = width / PANEL,
                           .page_offsets = block->page_offsets,
                           .begin = steps(c->format, p.begin), .end = steps(c->format, p.end)};
    if (values.begin < values.end) multiply(c->format, values);
}

// Takes up to TILE_ROWS queries through their blocks, of which each sees something. Returns how many keys it read.
INLINE int64_t attend_tile(const paged_attention *c, int64_t rows, const float *queries, query_state *states,
                           float *gathered) {
    const int64_t width = padded_dim(c);
    const float cap = c->cap * LOG2_E;
    patch patches[2 * TILE_ROWS];
    const int64_t num_patches = cut_into_patches(patches, states, rows);

    _Alignas(CACHE_LINE) float scores[TILE_ROWS][BLOCK_KEYS];
    for (int64_t i = 0; i < num_patches; i++) {
        const int64_t r = patches[i].first_row;
        score_patch(c, patches[i], states[r].block, queries + r * width, scores[r]);
    }

    for (int64_t r = 0; r < rows; r++) {
        const key_block *block = states[r].block;
        const int64_t first = states[r].first_key - block->start;
        const int64_t end = visible_end(&states[r]);
        scale_by_token(c, KEYS, scores[r], block->page_offsets, block->skipped, end);
        if (cap)
            for (int64_t i = block->skipped; i < end; i += LANES)
                store(scores[r] + i, soft_cap(load(scores[r] + i), cap));
        if (c->bias)
            for (int64_t i = block->skipped; i < end; i++) scores[r][i] += states[r].bias[block->start + i] * LOG2_E;
        weigh_scores(c->format, &states[r], scores[r], first, end, gathered + r * width, width);
        scale_by_token(c, VALUES, scores[r], block->page_offsets, block->skipped, end);
    }

    int64_t keys_read = 0;
    for (int64_t i = 0; i < num_patches; i++) {
        const int64_t r = patches[i].first_row;
        gather_patch(c, patches[i], states[r].block, scores[r], gathered + r * width);
        keys_read += patches[i].end - patches[i].begin;
    }
    return keys_read;
}

INLINE int64_t first_visible(const paged_attention *c, int64_t token) {
    return c->window ? max(0, c->positions[token] + 1 - c->window) : 0;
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
        .first_key = first_visible(c, token),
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
INLINE void find_pages(const paged_attention *c, key_block *block, int64_t kv_head, int64_t first_key,
                       int64_t end_key) {
    const int64_t panel_bytes = steps(c->format, c->head_dim) * step_bytes(c->format);
    block->skipped = max(0, first_key / PAGE_SIZE_TOKENS * PAGE_SIZE_TOKENS - block->start);
    for (int64_t key = block->skipped; key < min(BLOCK_KEYS, end_key - block->start); key += PANEL) {
        const int64_t offset = page_offset(c, block->sequence, block->start + key, kv_head);
        block->page_offsets[key / PAGE_SIZE_TOKENS] = offset;
        block->key_panels[key / PANEL] = c->data + offset + key % PAGE_SIZE_TOKENS / PANEL * panel_bytes;
    }
}
