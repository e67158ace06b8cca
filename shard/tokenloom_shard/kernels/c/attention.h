// Paged attention. A page holds one head's keys as panels of tokens, [panel][dimension][token], and then its values as
// panels of dimensions, [panel][token][dimension], so that both products are the one in matmul.h.
//
// A query meets its keys in blocks fixed by absolute position, and always as the cache stores them. So it gets the same
// bits whether it is part of a prompt chunk or decoded alone.
#pragma once
#include "matmul.h"
#include "rows.h"

enum {
    BLOCK_KEYS = 256,
    BLOCK_PAGES = BLOCK_KEYS / PAGE_SIZE_TOKENS,
    SPAN_ROWS = 48,  // queries that use a block of keys while it is in the CPU's cache
};

INLINE int64_t padded_dim(const paged_cache *c) { return ceil_div(c->head_dim, PANEL) * PANEL; }
INLINE int64_t half_page_bytes(const paged_cache *c) { return PAGE_SIZE_TOKENS * padded_dim(c) * element_bytes(c->format); }

// Where one head's part of the page that holds a sequence's position lies, in bytes from the start of the cache.
INLINE int64_t page_offset(const paged_cache *c, int64_t sequence, int64_t position, int64_t head) {
    const int64_t entry = c->table_starts[sequence] + position / PAGE_SIZE_TOKENS * c->frames_per_page;
    const int64_t frame = c->page_tables[entry + c->frame_offset];
    return (frame * c->kv_heads + head) * 2 * half_page_bytes(c);
}

INLINE void store_head(int format, int64_t dim, int64_t token, char *keys, char *values, const float *key,
                       const float *value) {
    for (int64_t d = 0; d < dim; d++) {
        write_element(format, keys, packed_index(format, dim, d, token), key[d]);
        write_element(format, values, packed_index(format, PAGE_SIZE_TOKENS, token, d), value[d]);
    }
}

// The same for BF16_PAIRS. An even token's value zeroes its partner's, which is multiplied by 0 and must not be junk.
INLINE void store_head_in_pairs(int64_t dim, int64_t token, char *keys, char *values, const float *key,
                                const float *value) {
    for (int64_t d = 0; d < dim; d += LANES) {
        uint32_t pairs[LANES / 2];
        NARROW_BF16(pairs, load_or(key, d, dim, 0));
        char *column = keys + 2 * packed_index(BF16_PAIRS, dim, d, token);
        UNROLL for (int i = 0; i < LANES / 2; i++)
            if (d + 2 * i < dim) memcpy(column + i * 4 * PANEL, pairs + i, 4);

        uint16_t __attribute__((vector_size(2 * LANES))) narrow;
        NARROW_BF16(&narrow, load_or(value, d, dim, 0));
        float *row = (float *)(values + 2 * packed_index(BF16_PAIRS, PAGE_SIZE_TOKENS, token & ~1, d));
        const bits wide = __builtin_convertvector(narrow, bits);
        store(row, (vec)(token % 2 ? ((bits)load(row) & 0xffff) | wide << 16 : wide));
    }
}

INLINE void rotate_and_store_row(const op *o, int64_t row) {
    const paged_cache *c = &o->cache;
    const int64_t dim = c->head_dim, half = c->rotary_dim / 2;
    const float *table = o->table, *cos = table + c->position_ids[0][row] * c->rotary_dim;
    float mixed[c->rotary_dim + 1];
    if (c->axes) {
        for (int64_t i = 0; i < 2 * half; i++)
            mixed[i] = table[c->position_ids[c->axes[i % half]][row] * c->rotary_dim + i];
        cos = mixed;
    }
    const float *sin = cos + half;
    float *heads = o->x.data + row * o->x.stride;
    for (int64_t head = 0; head < c->heads + c->kv_heads; head++) {
        float *own = heads + head * dim;
        if (c->head_norm) rms_norm(own, own, c->head_norm + (head >= c->heads) * dim, dim, o->scalar);
        float *restrict low = own, *restrict high = own + half;
        for (int64_t i = 0; i < half; i++) {
            float a = low[i], b = high[i];
            low[i] = a * cos[i] - b * sin[i];
            high[i] = b * cos[i] + a * sin[i];
        }
    }
    const int64_t sequence = c->sequence_indices[row], position = c->positions[row];
    const int64_t token = position % PAGE_SIZE_TOKENS;
    for (int64_t head = 0; head < c->kv_heads; head++) {
        const float *key = heads + (c->heads + head) * dim, *value = key + c->kv_heads * dim;
        char *keys = c->data + page_offset(c, sequence, position, head), *values = keys + half_page_bytes(c);
        if (c->format == BF16_PAIRS) store_head_in_pairs(dim, token, keys, values, key, value);
        else if (c->format == BF16) store_head(BF16, dim, token, keys, values, key, value);  // a constant is faster
        else if (c->format == F32) store_head(F32, dim, token, keys, values, key, value);
        else store_head(F16, dim, token, keys, values, key, value);
    }
}

INLINE bool continues_page(const paged_cache *c, int64_t row) {
    return row && c->positions[row] % PAGE_SIZE_TOKENS && c->sequence_indices[row] == c->sequence_indices[row - 1];
}

// The rows of one page share cache lines, and even words, so the task of the first takes them all.
FUNCTION void rotate_and_store_page(const void *context, int64_t row) {
    const op *o = context;
    if (continues_page(&o->cache, row)) return;
    do rotate_and_store_row(o, row++);
    while (row < *o->rows && continues_page(&o->cache, row));
}

// x is [queries, keys, values]. In place, norms queries and keys with epsilon `scalar` and rotates them by `table`.
// Writes keys and values to the cache.
FUNCTION void rotate_and_store(const op *o) { parallel_for(rotate_and_store_page, o, *o->rows); }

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
    const char *key_panels[BLOCK_KEYS / PANEL], *const *value_panels;
} key_block;

// Takes up to TILE_ROWS queries, in order of position, through one block.
INLINE void attend_tile(const paged_cache *c, const key_block *block, int64_t rows, const float *queries,
                        query_state *states, float *gathered, float cap) {
    const int64_t width = padded_dim(c), skipped = block->skipped;
    int64_t ends[TILE_ROWS];
    for (int64_t r = 0; r < rows; r++) ends[r] = max(0, min(BLOCK_KEYS, states[r].end_key - block->start));
    if (!ends[rows - 1]) return;

    _Alignas(CACHE_LINE) float scores[TILE_ROWS][BLOCK_KEYS];
    multiply(c->format, (product){queries, scores[0] + skipped, width, BLOCK_KEYS, rows,
                                  block->key_panels + skipped / PANEL, ceil_div(ends[rows - 1] - skipped, PANEL),
                                  .end = steps(c->format, c->head_dim)});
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
    product values = {scores[0], gathered, BLOCK_KEYS, width, rows, block->value_panels, width / PANEL,
                      .begin = steps(c->format, skipped), .end = ends[0], .page_offsets = block->page_offsets,
                      .accumulate = true};
    multiply(c->format, values);
    for (int64_t r = 1; r < rows; r++) {
        values.x = scores[r], values.y = gathered + r * width, values.rows = 1;
        values.begin = ends[0], values.end = ends[r];
        if (values.begin < values.end) multiply(c->format, values);
    }
}

// One span of tokens, for the query heads that share one key/value head.
FUNCTION void attend_span(const void *context, int64_t item) {
    const attention_job *job = context;
    const op *o = job->o;
    const paged_cache *c = &o->cache;
    const span s = job->spans[item % job->num_spans];
    const int64_t head = item / job->num_spans, group = c->heads / c->kv_heads, rows = s.num_tokens * group;
    const int64_t dim = c->head_dim, width = padded_dim(c), bytes = step_bytes(c->format);

    _Alignas(CACHE_LINE) float queries[rows][width], gathered[rows][width];
    query_state states[rows];
    memset(gathered, 0, sizeof gathered);
    for (int64_t r = 0; r < rows; r++) {
        int64_t token = s.first_token + r / group, query_head = head * group + r % group;
        int64_t first = c->window ? max(0, c->positions[token] + 1 - c->window) : 0;
        const float *query = o->x.data + token * o->x.stride + query_head * dim;
        for (int64_t d = 0; d < dim; d++) queries[r][d] = query[d] * (float)(o->scalar * LOG2_E);
        if (c->format == BF16_PAIRS) to_pairs(queries[r], queries[r], dim);
        states[r] = (query_state){splat(0), -INFINITY, first, c->last_visible[token] + 1};
        if (c->bias) states[r].bias = c->bias + (2 * query_head + 1) * c->context - c->positions[token];
    }

    const char *value_panels[width / PANEL];
    for (int64_t p = 0; p < width / PANEL; p++)
        value_panels[p] = c->data + half_page_bytes(c) + p * steps(c->format, PAGE_SIZE_TOKENS) * bytes;
    key_block block = {states[0].first_key / BLOCK_KEYS * BLOCK_KEYS, .value_panels = value_panels};
    for (const int64_t end = states[rows - 1].end_key; block.start < end; block.start += BLOCK_KEYS) {
        block.skipped = max(0, states[0].first_key / PAGE_SIZE_TOKENS * PAGE_SIZE_TOKENS - block.start);
        for (int64_t key = block.skipped; key < min(BLOCK_KEYS, end - block.start); key += PANEL) {
            int64_t offset = page_offset(c, s.sequence, block.start + key, head);
            block.page_offsets[key / PAGE_SIZE_TOKENS] = offset;
            block.key_panels[key / PANEL] = c->data + offset + key % PAGE_SIZE_TOKENS / PANEL * steps(c->format, dim) * bytes;
        }
        for (int64_t r = 0; r < rows; r += TILE_ROWS)
            attend_tile(c, &block, min(TILE_ROWS, rows - r), queries[r], states + r, gathered[r], o->factor * LOG2_E);
    }

    for (int64_t r = 0; r < rows; r++) {
        float *y = o->y.data + (s.first_token + r / group) * o->y.stride + (head * group + r % group) * dim;
        float scale = 1 / sum_lanes(states[r].total);
        for (int64_t d = 0; d < dim; d++) y[d] = gathered[r][d] * scale;
    }
}

// y = attention of the queries in x over the cache, with scores scaled by `scalar` and capped by `factor`.
// Needs scratch for a span per row.
FUNCTION void attend(const op *o) {
    const paged_cache *c = &o->cache;
    const int64_t span_tokens = max(1, SPAN_ROWS / (c->heads / c->kv_heads));
    span *spans = o->scratch;
    attention_job job = {o, spans};
    for (int32_t s = 0; s < *c->num_sequences; s++)
        for (int32_t token = c->query_starts[s]; token < c->query_starts[s + 1]; token += span_tokens)
            spans[job.num_spans++] = (span){s, token, min(span_tokens, c->query_starts[s + 1] - token)};
    parallel_for(attend_span, &job, job.num_spans * c->kv_heads);
}
