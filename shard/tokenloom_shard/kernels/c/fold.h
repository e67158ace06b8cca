// bfloat16 weights in 12 bits each, without loss, since a step with few rows waits only for memory.
//
// A panel is cut into groups of four vectors. A group's magnitudes nearly always lie within 16 powers of two, so each
// is stored as 11 bits above the least, beside its sign. That frees 4 bits of each number in three vectors, which then
// hold the fourth. The panel starts with each group's least magnitude, or UNFOLDED if it is stored as it is.
//
// A weight starts with its panels' offsets. The panels follow with no gaps, which would halve the rate at which the CPU
// fetches them. There is room at the end for every group to be unfolded, so that new weights always fit in its place.
#pragma once
#include "vector.h"

enum {
    FOLDS = LANES >= 8,                               // not measured with narrower vectors
    PLAIN_BF16 = HAS_BF16_PAIRS ? BF16_PAIRS : BF16,  // what a folded weight unfolds to
    GROUP_STEPS = HAS_BF16_PAIRS ? 2 : 4,
    GROUP_BYTES = 4 * sizeof(vec),
    UNFOLDED = 0xffff,
    OWN_BITS = 0x87ff,  // of a folded number: its sign, and its magnitude above the least
};

INLINE int64_t count_groups(int64_t num_steps) { return num_steps / GROUP_STEPS; }
INLINE int64_t header_bytes(int64_t num_groups) { return ceil_div(2 * num_groups, CACHE_LINE) * CACHE_LINE; }

// Gives where a panel starts, in any format. `panel` may be one past the last.
INLINE const char *find_panel(const packed_weight *w, int64_t panel) {
    return w->data + (w->format == FOLDED ? ((const int64_t *)w->data)[panel] : panel * w->panel_bytes);
}

// Reads the group at `from`, and returns where the next one is.
INLINE const char *unfold_group(vec *w, const char *from, uint16_t least) {
    UNROLL for (int i = 0; i < 3; i++) w[i] = load(from + i * sizeof(vec));
    if (__builtin_expect(least == UNFOLDED, 0)) {
        w[3] = load(from + 3 * sizeof(vec));
        return from + GROUP_BYTES;
    }
    const bits a = (bits)w[0], b = (bits)w[1], c = (bits)w[2];
    const bits base = (bits)((shorts){0} + least);
    const uint32_t both = 0x10001;  // halves of a lane; no sum carries from one into the other
    const bits low = (a >> 11 & 0xf * both) | (b >> 7 & 0xf0 * both);
    w[3] = (vec)((low | (c >> 3 & 0x700 * both) | (c << 1 & 0x8000 * both)) + base);
    UNROLL for (int i = 0; i < 3; i++) w[i] = (vec)(((bits)w[i] & OWN_BITS * both) + base);
    return from + 3 * sizeof(vec);
}

INLINE void unfold_panel(vec *to, const char *panel, int64_t num_groups) {
    const char *from = panel + header_bytes(num_groups);
    for (int64_t g = 0; g < num_groups; g++) from = unfold_group(to + 4 * g, from, ((const uint16_t *)panel)[g]);
}

// Returns the end of what it wrote.
INLINE char *fold_panel(char *to, const char *from, int64_t num_groups) {
    uint16_t *header = (uint16_t *)to;
    to += header_bytes(num_groups);
    for (int64_t g = 0; g < num_groups; g++) {
        union { shorts vectors[4]; int16_t numbers[8 * LANES]; } group;
        memcpy(&group, from + g * GROUP_BYTES, GROUP_BYTES);
        int16_t least = INT16_MAX;
        int16_t most = 0;
        for (int i = 0; i < 8 * LANES; i++) {
            const int16_t size = group.numbers[i] & INT16_MAX;
            least = size < least ? size : least;
            most = size > most ? size : most;
        }
        const bool fits = most - least < 1 << 11;
        shorts *v = group.vectors;
        if (fits) {
            for (int i = 0; i < 4; i++) v[i] -= (uint16_t)least;
            v[0] |= (v[3] & 0xf) << 11;
            v[1] |= (v[3] & 0xf0) << 7;
            v[2] |= (v[3] & 0x700) << 3 | (v[3] & 0x8000) >> 1;
        }
        header[g] = fits ? least : UNFOLDED;
        memcpy(to, v, GROUP_BYTES);
        to += fits ? 3 * sizeof(vec) : GROUP_BYTES;
    }
    return to;
}

// Each row of x is the bits of a panel. y receives the weight; each row has room for a panel, a header and an offset.
// Layers are packed on several threads at once, so this must not use the pool.
FUNCTION void fold(const op *o) {
    int64_t *offsets = (int64_t *)o->y.data;
    const int64_t num_groups = o->x.width * sizeof(float) / GROUP_BYTES;
    char *start = (char *)offsets;
    offsets[0] = (*o->rows * sizeof(int64_t) / CACHE_LINE + 1) * CACHE_LINE;
    for (int64_t p = 0; p < *o->rows; p++) {
        const char *panel = (const char *)(o->x.data + p * o->x.stride);
        offsets[p + 1] = fold_panel(start + offsets[p], panel, num_groups) - start;
    }
}
