// Finding pages in the KV cache, and writing to them.
//
// A frame holds one head's keys as panels of tokens, [panel][dimension][token], and then its values as panels of
// dimensions, [panel][token][dimension], so that both of attention's matmuls are the one in matmul.h.
// In 8 bits, the keys are followed by a scale for each token, and so are the values.
#pragma once
#include "cache_codes.h"
#include "rows.h"

// One layer's attention, its KV cache as [frame][kv head][keys, values], and the step's view of it.
typedef struct {
    char *data;
    int64_t format, frame_bytes;            // the distance from one frame to the next
    int64_t frames_per_page, frame_offset;  // as in `LayerCache`
    // These are as in `Attention`. An array that it lacks is NULL.
    int64_t heads, kv_heads, head_dim, window, rotary_dim, context, pair_distance;
    int64_t query_step, keys_start, values_start;
    int64_t stores, norms_values, is_gated;
    double scale, cap, epsilon;
    const float *rotary, *bias, *head_norm, *query_scales, *sinks;
    const int32_t *axes;
    // The rest are as in `Batch`.
    const int32_t *num_sequences, *sequence_indices, *positions;
    const int32_t *position_ids[3];  // and `height_ids` and `width_ids`
    const int32_t *last_visible, *query_starts;
    const int32_t *table_starts;  // the row of this layer's group
    const int32_t *page_tables;
} paged_attention;

INLINE int64_t padded_dim(const paged_attention *c) { return ceil_div(c->head_dim, PANEL) * PANEL; }

enum half_page { KEYS, VALUES };

// The size of one head's keys in a frame, and so of its values.
INLINE int64_t half_page_bytes(const paged_attention *c) {
    const int64_t scale_bytes = is_cache_codes(c->format) ? sizeof(float) : 0;
    return PAGE_SIZE_TOKENS * (padded_dim(c) * element_bytes(c->format) + scale_bytes);
}

// Gives the scales of the 8-bit keys or values that start at `codes`.
INLINE float *scales_after(const paged_attention *c, const char *codes) {
    return (float *)(codes + PAGE_SIZE_TOKENS * padded_dim(c));
}

// Multiplies a row's scores by the scales of their keys, or its weights by those of their values, if there are any.
// `begin` is the start of a page. The row's last vector may be left with junk past `end`.
INLINE void scale_by_token(const paged_attention *c, enum half_page half, float *row, const int64_t *page_offsets,
                           int64_t begin, int64_t end) {
    if (!is_cache_codes(c->format)) return;
    const char *scales = (const char *)scales_after(c, c->data + half * half_page_bytes(c));
    for (uint64_t i = begin; (int64_t)i < end; i += LANES) {
        const char *own = scales + page_offsets[i / PAGE_SIZE_TOKENS] + i % PAGE_SIZE_TOKENS * sizeof(float);
        store(row + i, load(row + i) * load(own));
    }
}

// Where one head's part of the page that holds a sequence's position lies, in bytes from the start of the cache.
INLINE int64_t page_offset(const paged_attention *c, int64_t sequence, int64_t position, int64_t head) {
    const int64_t entry = c->table_starts[sequence] + position / PAGE_SIZE_TOKENS * c->frames_per_page;
    const int64_t frame = c->page_tables[entry + c->frame_offset];
    return frame * c->frame_bytes + head * 2 * half_page_bytes(c);
}

// Writes one head's key and value to row `token` of a frame.
INLINE void store_head(int format, int64_t dim, int64_t token, char *keys, char *values, const float *key,
                       const float *value) {
    const int64_t size = element_bytes(format);
    char *column = keys + packed_index(format, dim, 0, token) * size;
    int64_t d = 0;
    for (; d + PANEL <= dim; d += PANEL) {
        _Alignas(sizeof(vec)) char step[PANEL * sizeof(float)];
        write_step(format, step, key + d);
        UNROLL for (int i = 0; i < PANEL; i++)
            memcpy(column + (d + i) * PANEL * size, step + packed_index(format, 1, 0, i) * size, size);
        write_step(format, values + packed_index(format, PAGE_SIZE_TOKENS, token, d) * size, value + d);
    }
    for (; d < dim; d++) {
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

// Writes one token's codes to panels of dimensions, as values lie. `codes` is padded to whole panels.
INLINE void store_value_codes(const paged_attention *c, int64_t token, char *values, const uint8_t *codes) {
    for (int64_t d = 0; d < padded_dim(c); d += PANEL)
        memcpy(values + packed_index(c->format, PAGE_SIZE_TOKENS, token, d), codes + d, PANEL);
}

// The same as `store_head` for 8 bits.
INLINE void store_head_in_codes(const paged_attention *c, int64_t token, char *keys, char *values, const float *key,
                                const float *value) {
    const int64_t dim = c->head_dim;
    uint8_t codes[padded_dim(c)];
    memset(codes, 0, sizeof codes);
    scales_after(c, keys)[token] = to_cache_codes(c->format, codes, key, dim);
    char *column = keys + packed_index(c->format, dim, 0, token);
    for (int64_t d = 0; d < dim; d++) column[d * PANEL] = codes[d];
    scales_after(c, values)[token] = to_cache_codes(c->format, codes, value, dim);
    store_value_codes(c, token, values, codes);
}

// Gives a token's cosines, followed by its sines. If they come from several rows of the table, they are put in `mixed`.
INLINE const float *find_angles(const paged_attention *c, int64_t row, float *mixed) {
    if (!c->axes) return c->rotary + c->position_ids[0][row] * c->rotary_dim;
    for (int64_t i = 0; i < c->rotary_dim; i++) {
        const int32_t *ids = c->position_ids[c->axes[i % (c->rotary_dim / 2)]];
        mixed[i] = c->rotary[ids[row] * c->rotary_dim + i];
    }
    return mixed;
}

// Readies one head's query or key, in place.
INLINE void norm_and_rotate(const paged_attention *c, float *head, bool is_key, const float *cos) {
    const int64_t dim = c->head_dim;
    if (c->head_norm) rms_norm(head, head, is_key ? c->head_norm + dim : c->head_norm, dim, c->epsilon);
    const int64_t pairs = c->rotary_dim / 2;
    const float *sin = cos + pairs;
    float *restrict low = head;
    float *restrict high = head + c->pair_distance;
    for (int64_t i = 0; i < pairs; i++) {
        const float a = low[i];
        const float b = high[i];
        low[i] = a * cos[i] - b * sin[i];
        high[i] = b * cos[i] + a * sin[i];
    }
    if (is_cache_codes(c->format)) spread_outliers(head, dim);
}

// Copies one head's value, through its norm if it has one.
INLINE void ready_value(const paged_attention *c, float *value, const float *given) {
    const int64_t dim = c->head_dim;
    if (!c->norms_values) {
        memcpy(value, given, dim * sizeof(float));
        return;
    }
    float ones[dim];
    for (int64_t d = 0; d < dim; d++) ones[d] = 1;
    rms_norm(value, given, ones, dim, c->epsilon);
}

// Readies and stores one token's keys and values. `heads` is its row of x.
INLINE void store_row(const paged_attention *c, int64_t row, float *heads, const float *angles) {
    const int64_t dim = c->head_dim;
    const int64_t sequence = c->sequence_indices[row];
    const int64_t position = c->positions[row];
    const int64_t token = position % PAGE_SIZE_TOKENS;
    for (int64_t head = 0; head < c->kv_heads; head++) {
        float value[dim];
        ready_value(c, value, heads + c->values_start + head * dim);  // first, since it may be the key
        float *key = heads + c->keys_start + head * dim;
        norm_and_rotate(c, key, true, angles);

        char *keys = c->data + page_offset(c, sequence, position, head);
        char *values = keys + half_page_bytes(c);
        if (is_cache_codes(c->format)) store_head_in_codes(c, token, keys, values, key, value);
        else if (c->format == BF16_PAIRS) store_head_in_pairs(dim, token, keys, values, key, value);
        else if (c->format == BF16) store_head(BF16, dim, token, keys, values, key, value);  // a constant is faster
        else if (c->format == F32) store_head(F32, dim, token, keys, values, key, value);
        else store_head(F16, dim, token, keys, values, key, value);
    }
}

INLINE bool continues_page(const paged_attention *c, int64_t row) {
    return row && c->positions[row] % PAGE_SIZE_TOKENS && c->sequence_indices[row] == c->sequence_indices[row - 1];
}

// The rows of one page share the CPU's cache lines, and even words, so the task of the first takes them all.
FUNCTION void rotate_and_store_page(const void *context, int64_t row) {
    const op *o = context;
    const paged_attention *c = o->arguments;
    if (continues_page(c, row)) return;
    do {
        float mixed[c->rotary_dim + 1];
        const float *angles = find_angles(c, row, mixed);
        float *heads = o->x.data + row * o->x.stride;
        for (int64_t head = 0; head < c->heads; head++) norm_and_rotate(c, heads + head * c->query_step, false, angles);
        if (c->stores) store_row(c, row, heads, angles);
        row++;
    } while (row < *o->rows && continues_page(c, row));
}

// x is [queries, keys, values], and the arguments are a `paged_attention`. Norms and rotates queries and keys in place,
// and writes keys and values to the cache.
FUNCTION void rotate_and_store(const op *o) { parallel_for(rotate_and_store_page, o, *o->rows); }
