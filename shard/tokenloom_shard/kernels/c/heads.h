// A matmul with a matrix for each head. See `HeadWeights` in `operands/latent.py`.
#pragma once
#include "linear.h"

enum { HEAD_TASK_ROWS = 12 * TILE_ROWS };  // that use one head's matrix while it is in the CPU's cache

typedef struct {
    int64_t heads, is_transposed;
} head_matmul;

// Runs `t` on panels that lie one after another.
INLINE void multiply_from(int format, matmul t, const char *first, int64_t panel_bytes) {
    const char *panels[t.num_panels];
    for (int64_t p = 0; p < t.num_panels; p++) panels[p] = first + p * panel_bytes;
    t.panels = panels;
    multiply(format, t);
}

// Adds what one adapter makes of a tile's x to its sums. A head's rows of B may begin within a panel.
INLINE void add_head_adapter(const op *o, const matmul *tile, int64_t head, lora_factors factors) {
    const head_matmul *m = o->arguments;
    const int64_t format = o->adapters.format;
    const int64_t bytes = step_bytes(format);
    const int64_t inputs = o->weight.depth;
    const int64_t outputs = o->weight.columns;

    const int64_t narrow_width = ceil_div(factors.rank, PANEL) * PANEL;
    _Alignas(CACHE_LINE) float narrow[TILE_ROWS][narrow_width];
    const matmul down = {.x = tile->x, .x_stride = tile->x_stride, .rows = tile->rows,
                         .y = narrow[0], .y_stride = narrow_width,
                         .num_panels = narrow_width / PANEL, .end = tile->end};
    const char *a = o->adapters.pool + factors.down * element_bytes(format);
    const int64_t first_step = m->is_transposed ? steps(format, head * inputs) : 0;
    const int64_t num_steps = steps(format, m->is_transposed ? m->heads * inputs : inputs);
    multiply_from(format, down, a + first_step * bytes, num_steps * bytes);
    if (format == BF16_PAIRS)
        for (int64_t r = 0; r < tile->rows; r++) to_pairs(narrow[r], narrow[r], factors.rank);

    const int64_t first_column = m->is_transposed ? 0 : head * outputs;
    const int64_t skipped = first_column % PANEL;
    const int64_t wide_width = ceil_div(skipped + outputs, PANEL) * PANEL;
    _Alignas(CACHE_LINE) float wide[TILE_ROWS][wide_width];
    const matmul up = {.x = narrow[0], .x_stride = narrow_width, .rows = tile->rows,
                       .y = wide[0], .y_stride = wide_width,
                       .num_panels = wide_width / PANEL, .end = steps(format, factors.rank)};
    const char *b = o->adapters.pool + factors.up * element_bytes(format);
    multiply_from(format, up, b + first_column / PANEL * up.end * bytes, up.end * bytes);
    for (int64_t r = 0; r < tile->rows; r++)
        for (int64_t i = 0; i < outputs; i++) tile->y[r * tile->y_stride + i] += wide[r][skipped + i];
}

// Takes some rows through one head's matrix, in tiles whose rows have the same adapter.
FUNCTION void multiply_head(const void *context, int64_t item) {
    const op *o = context;
    const head_matmul *m = o->arguments;
    const packed_weight *w = &o->weight;
    const packed_adapters *a = &o->adapters;
    const bool is_adapted = a->count && *a->count;
    const int64_t head = item % m->heads;
    const int64_t first = item / m->heads * HEAD_TASK_ROWS;
    const int64_t last = min(*o->rows, first + HEAD_TASK_ROWS);
    const int64_t num_panels = ceil_div(w->columns, PANEL);
    const int64_t pairs_width = ceil_div(w->depth, PANEL) * PANEL / 2;

    _Alignas(CACHE_LINE) float pairs[TILE_ROWS][pairs_width], sums[TILE_ROWS][num_panels * PANEL];
    for (int64_t row = first, end; row < last; row = end) {
        end = min(last, row + TILE_ROWS);
        if (is_adapted) end = end_of_run(a, row, end);
        matmul t = {.x = o->x.data + row * o->x.stride + head * (o->x.width / m->heads), .x_stride = o->x.stride,
                    .rows = end - row, .y = sums[0], .y_stride = num_panels * PANEL,
                    .num_panels = num_panels, .end = steps(w->format, w->depth), .is_streamed = row == first};
        if (w->format == BF16_PAIRS) {
            for (int64_t r = 0; r < t.rows; r++) to_pairs(pairs[r], t.x + r * t.x_stride, w->depth);
            t.x = pairs[0];
            t.x_stride = pairs_width;
        }
        multiply_from(w->format, t, w->data + head * num_panels * w->panel_bytes, w->panel_bytes);
        if (is_adapted && a->slots[row] >= 0 && a->table[a->slots[row]].rank)
            add_head_adapter(o, &t, head, a->table[a->slots[row]]);
        for (int64_t r = 0; r < t.rows; r++)
            memcpy(o->y.data + (row + r) * o->y.stride + head * w->columns, sums[r], w->columns * sizeof(float));
    }
}

// For each head, y = x * its matrix, and what `adapters` add. `weight` describes the first head's, which the others'
// follow. `arguments` is a `head_matmul`.
FUNCTION void multiply_heads(const op *o) {
    const head_matmul *m = o->arguments;
    parallel_for(multiply_head, o, m->heads * ceil_div(*o->rows, HEAD_TASK_ROWS));
}
