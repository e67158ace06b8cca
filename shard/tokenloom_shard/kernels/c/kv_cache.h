// Finding pages in the KV cache, and writing to them.
//
// A frame holds one head's keys as panels of tokens, [panel][dimension][token], and then its values as panels of
// dimensions, [panel][token][dimension], so that both of attention's matmuls are the one in matmul.h.
#pragma once
#include "rows.h"

INLINE int64_t padded_dim(const paged_cache *c) { return ceil_div(c->head_dim, PANEL) * PANEL; }

// The size of one head's keys in a frame, and so of its values.
INLINE int64_t half_page_bytes(const paged_cache *c) {
    return PAGE_SIZE_TOKENS * padded_dim(c) * element_bytes(c->format);
}

// Where one head's part of the page that holds a sequence's position lies, in bytes from the start of the cache.
INLINE int64_t page_offset(const paged_cache *c, int64_t sequence, int64_t position, int64_t head) {
    const int64_t entry = c->table_starts[sequence] + position / PAGE_SIZE_TOKENS * c->frames_per_page;
    const int64_t frame = c->page_tables[entry + c->frame_offset];
    return (frame * c->kv_heads + head) * 2 * half_page_bytes(c);
}

// Writes one head's key and value to row `token` of a frame.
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

// Norms and rotates one token's queries and keys, in place.
INLINE void rotate_row(const op *o, int64_t row) {
    const paged_cache *c = &o->cache;
    const int64_t dim = c->head_dim;
    const int64_t half = c->rotary_dim / 2;
    const float *cos = o->rotary + c->position_ids[0][row] * c->rotary_dim;
    float mixed[c->rotary_dim + 1];
    if (c->axes) {
        for (int64_t i = 0; i < 2 * half; i++) {
            const int32_t *ids = c->position_ids[c->axes[i % half]];
            mixed[i] = o->rotary[ids[row] * c->rotary_dim + i];
        }
        cos = mixed;
    }
    const float *sin = cos + half;
    float *heads = o->x.data + row * o->x.stride;
    for (int64_t head = 0; head < c->heads + c->kv_heads; head++) {
        float *own = heads + head * dim;
        if (c->head_norm) {
            const float *gains = head < c->heads ? c->head_norm : c->head_norm + dim;
            rms_norm(own, own, gains, dim, o->epsilon);
        }
        float *restrict low = own;
        float *restrict high = own + half;
        for (int64_t i = 0; i < half; i++) {
            const float a = low[i];
            const float b = high[i];
            low[i] = a * cos[i] - b * sin[i];
            high[i] = b * cos[i] + a * sin[i];
        }
    }
}

INLINE void store_row(const op *o, int64_t row) {
    const paged_cache *c = &o->cache;
    const int64_t dim = c->head_dim;
    const int64_t sequence = c->sequence_indices[row];
    const int64_t position = c->positions[row];
    const int64_t token = position % PAGE_SIZE_TOKENS;
    const float *heads = o->x.data + row * o->x.stride;
    for (int64_t head = 0; head < c->kv_heads; head++) {
        const float *key = heads + (c->heads + head) * dim;
        const float *value = key + c->kv_heads * dim;
        char *keys = c->data + page_offset(c, sequence, position, head);
        char *values = keys + half_page_bytes(c);
        if (c->format == BF16_PAIRS) store_head_in_pairs(dim, token, keys, values, key, value);
        else if (c->format == BF16) store_head(BF16, dim, token, keys, values, key, value);  // a constant is faster
        else if (c->format == F32) store_head(F32, dim, token, keys, values, key, value);
        else store_head(F16, dim, token, keys, values, key, value);
    }
}

INLINE bool continues_page(const paged_cache *c, int64_t row) {
    return row && c->positions[row] % PAGE_SIZE_TOKENS && c->sequence_indices[row] == c->sequence_indices[row - 1];
}

// The rows of one page share the CPU's cache lines, and even words, so the task of the first takes them all.
FUNCTION void rotate_and_store_page(const void *context, int64_t row) {
    const op *o = context;
    if (continues_page(&o->cache, row)) return;
    do {
        rotate_row(o, row);
        store_row(o, row);
        row++;
    } while (row < *o->rows && continues_page(&o->cache, row));
}

// x is [queries, keys, values]. In place, norms queries and keys with `epsilon` and rotates them by `rotary`.
// Writes keys and values to the cache.
FUNCTION void rotate_and_store(const op *o) { parallel_for(rotate_and_store_page, o, *o->rows); }
