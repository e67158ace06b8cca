// Many rows by 16-bit weights. Widening a weight in registers takes the ports that multiply, and unfolding it takes
// more. So here each weight is widened once into the CPU's cache, for a whole block of rows. No bits change.
#pragma once
#include "matmul.h"

enum {
    WIDENED_BYTES = 128 << 10,  // of the weights that are held at a time. Shorter parts, to fit L1, were slower
    WIDENED_BLOCK_ROWS = 128,
    LEAST_WIDENED_ROWS = 32,
};

INLINE bool can_widen(int format) { return format == FOLDED || format == BF16 || format == F16; }

// Widens `count` steps of a panel from step `first` on, which lies at `from`. Returns where the next step lies.
// BF16_PAIRS is multiplied as it is, so it is only unfolded.
INLINE const char *widen_steps(int format, vec *to, const char *panel, const char *from, int64_t first, int64_t count) {
    if (format != FOLDED) {
        for (int64_t k = 0; k < count; k++, from += step_bytes(format))
            UNROLL for (int half = 0; half < 2; half++) *to++ = load_weights(format, from, half);
        return from;
    }
    for (int64_t g = count_groups(first); g < count_groups(first + count); g++) {
        vec group[4];
        from = unfold_group(group, from, ((const uint16_t *)panel)[g]);
        UNROLL for (int k = 0; k < GROUP_STEPS; k++)
            UNROLL for (int half = 0; half < 2; half++)
                *to++ = load_weights(PLAIN_BF16, (const char *)group + k * step_bytes(PLAIN_BF16), half);
    }
    return from;
}

// Runs `t`, which may have any number of rows, on the weight's panels from `first_panel` on.
INLINE void multiply_widened(const packed_weight *w, int64_t first_panel, matmul t) {
    const int format = w->format == FOLDED && HAS_BF16_PAIRS ? BF16_PAIRS : F32;
    const int64_t num_tiles = ceil_div(t.rows, TILE_ROWS);
    const int64_t most_steps = WIDENED_BYTES / step_bytes(F32) / t.num_panels;
    vec widened[t.num_panels][2 * most_steps];
    const char *panels[TILE_PANELS], *from[TILE_PANELS];
    for (int64_t p = 0; p < t.num_panels; p++) {
        panels[p] = (const char *)widened[p];
        from[p] = find_panel(w, first_panel + p) + (w->format == FOLDED ? header_bytes(count_groups(t.end)) : 0);
    }

    // The tiles share out the fetching of the next task's panels.
    const char *next = find_panel(w, first_panel + t.num_panels);
    const int64_t stored_bytes = next - find_panel(w, first_panel);
    matmul part = {.x_stride = t.x_stride, .y_stride = t.y_stride, .panels = panels, .num_panels = t.num_panels,
                   .ahead_step = ceil_div(stored_bytes, t.num_panels * t.end * num_tiles)};
    for (int64_t first = 0; first < t.end; first += most_steps) {
        part.end = min(most_steps, t.end - first);
        part.accumulate = first > 0;
        for (int64_t p = 0; p < t.num_panels; p++) {
            const char *panel = find_panel(w, first_panel + p);
            if (w->format == FOLDED) from[p] = widen_steps(FOLDED, widened[p], panel, from[p], first, part.end);
            else if (w->format == BF16) from[p] = widen_steps(BF16, widened[p], panel, from[p], first, part.end);
            else from[p] = widen_steps(F16, widened[p], panel, from[p], first, part.end);
        }
        for (int64_t i = 0; i < num_tiles; i++) {
            const int64_t row = t.rows * i / num_tiles;
            part.rows = t.rows * (i + 1) / num_tiles - row;
            part.x = t.x + row * t.x_stride + first;
            part.y = t.y + row * t.y_stride;
            part.ahead = next + stored_bytes * (first * num_tiles + i * part.end) / (t.end * num_tiles);
            multiply(format, part);
        }
    }
}
