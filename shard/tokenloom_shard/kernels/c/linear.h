// Linear layers on packed weights. Rows are cut into tiles, and tiles are gathered into blocks. Panels are gathered
// into groups. A task takes one block through one group.
#pragma once
#include "activations.h"
#include "matmul.h"
#include "widened.h"

#ifndef BLOCK_BYTES
#define BLOCK_BYTES (192 << 10)  // of input rows, which stay in the L2 cache while the weights stream past
#endif

enum {
    GROUP_PANELS = STREAMS > 2 ? STREAMS : 2,  // that one task takes
    NARROW_ROWS = 4 * TILE_ROWS,               // that one task multiplies by an adapter's A
    LEAST_BLOCK_TILES = 4,
    INTEGER_ROW_MULTIPLE = 8,                  // which is whole tiles of the integer matmul
    INTEGER_BLOCK_ROWS = 128,                  // for which it unpacks a weight once
};

typedef struct {
    const op *o;
    matrix x;  // as the weight's format takes it
    int64_t num_panels, group_panels, num_groups, num_tiles, num_blocks;
    bool is_adapted, is_widened;
} linear_job;

// Adds the bias and applies the activation, from `sums` to the output. A gated panel is LANES gates, then their inputs.
INLINE void finish_tile(const linear_job *job, const matmul *t, int64_t row, int64_t panel) {
    const float *bias = job->o->weight.bias;
    const activation a = *(const activation *)job->o->arguments;
    for (int64_t r = 0; r < t->rows; r++) {
        float *y = job->o->y.data + (row + r) * job->o->y.stride;
        for (int64_t p = panel; p < panel + t->num_panels; p++) {
            const float *sums = t->y + r * t->y_stride + (p - panel) * PANEL;
            vec low = load(sums);
            vec high = load(sums + LANES);
            if (bias) {
                low += load(bias + p * PANEL);
                high += load(bias + p * PANEL + LANES);
            }
            if (a.is_gated) {
                store(y + p * LANES, apply_gate(a, low, high));
            } else {
                store(y + p * PANEL, apply_function(a, low));
                store(y + p * PANEL + LANES, apply_function(a, high));
            }
        }
    }
}

// Gives the end of the rows from `row` on that share its adapter, at most `end`.
INLINE int64_t end_of_run(const packed_adapters *a, int64_t row, int64_t end) {
    for (int64_t next = row + 1; next < end; next++)
        if (a->slots[next] != a->slots[row]) return next;
    return end;
}

// Runs `t` on some panels of an adapter's A or B, which starts at element `start` of the pool.
INLINE void multiply_factor(const op *o, matmul t, int64_t start, int64_t panel, int64_t depth) {
    const int64_t format = o->adapters.format;
    const int64_t panel_bytes = steps(format, depth) * step_bytes(format);
    const char *panels[TILE_PANELS];
    const char *first = o->adapters.pool + start * element_bytes(format) + panel * panel_bytes;
    for (int64_t p = 0; p < t.num_panels; p++) panels[p] = first + p * panel_bytes;
    t.panels = panels;
    t.end = steps(format, depth);
    t.ahead = first + t.num_panels * panel_bytes;
    t.ahead_step = step_bytes(format);
    multiply(format, t);
}

// Goes on with a tile's sums, as if each row's x * A were further inputs and its B their weights.
INLINE void add_adapters(const op *o, const matmul *tile, int64_t first, int64_t panel) {
    const packed_adapters *a = &o->adapters;
    for (int64_t row = first, end; row < first + tile->rows; row = end) {
        end = end_of_run(a, row, first + tile->rows);
        if (a->slots[row] < 0) continue;
        const lora_factors *factors = &a->table[a->slots[row]];
        if (!factors->rank) continue;
        matmul t = {.x = a->narrow.data + row * a->narrow.stride, .x_stride = a->narrow.stride, .rows = end - row,
                    .y = tile->y + (row - first) * tile->y_stride, .y_stride = tile->y_stride,
                    .num_panels = tile->num_panels, .accumulate = true};
        multiply_factor(o, t, factors->up, panel, factors->rank);
    }
}

// Multiplies one block of rows by one group of panels.
INLINE void float_task(const linear_job *job, int64_t item) {
    const packed_weight *w = &job->o->weight;
    const int64_t rows = *job->o->rows;
    const int64_t block = item / job->num_groups;
    const int64_t panel = item % job->num_groups * job->group_panels;
    const int64_t first = job->num_tiles * block / job->num_blocks;  // of the block's tiles
    const int64_t count = job->num_tiles * (block + 1) / job->num_blocks - first;
    const bool unfolds = w->format == FOLDED && count > 1;  // the first tile does, for the rest
    int64_t format = w->format;
    const int64_t bytes = step_bytes(format == FOLDED ? PLAIN_BF16 : format);

    const char *panels[TILE_PANELS];
    _Alignas(CACHE_LINE) float sums[TALL_ROWS][TILE_PANELS * PANEL];
    matmul t = {.x_stride = job->x.stride, .y = sums[0], .y_stride = TILE_PANELS * PANEL, .panels = panels,
                .num_panels = min(job->group_panels, job->num_panels - panel), .block = w->block,
                .is_streamed = count == 1, .end = format == FP8 ? w->panel_bytes / bytes : job->x.width};
    const char *stored = find_panel(w, panel);
    const char *next = find_panel(w, panel + t.num_panels);
    const int64_t stored_bytes = w->format == FOLDED ? bytes * 25 / 32 : bytes;  // of a step, about
    t.ahead_step = count > 1 ? ceil_div(stored_bytes, count) : 0;
    vec plain[t.num_panels][unfolds ? 4 * count_groups(t.end) : 1];
    t.unfolded = unfolds ? plain[0] : NULL;
    for (int64_t p = 0; p < t.num_panels; p++) panels[p] = find_panel(w, panel + p);

    for (int64_t i = 0; i < count; i++) {
        int64_t row = rows * (first + i) / job->num_tiles;
        t.rows = rows * (first + i + 1) / job->num_tiles - row;
        t.x = job->x.data + row * job->x.stride;
        // The tiles share out the fetching of the next group, so that memory is busy for as long as they are.
        t.ahead = next + (next - stored) * i / count;
        multiply(format, t);
        if (t.unfolded) {
            for (int64_t p = 0; p < t.num_panels; p++) panels[p] = (const char *)plain[p];
            t.unfolded = NULL;
            format = PLAIN_BF16;
        }
        if (job->is_adapted) add_adapters(job->o, &t, row, panel);
        finish_tile(job, &t, row, panel);
    }
}

// Does what `multiply_widened` does, for a weight of integers.
INLINE void multiply_integers(const packed_weight *w, int64_t panel, matmul t) {
    const integer_matmul m = {.weight = w, .panels = find_panel(w, panel), .num_panels = t.num_panels,
                              .x = (const char *)t.x, .x_stride = t.x_stride * sizeof(float), .y = t.y, .rows = t.rows};
    w->integers->multiply(&m);
}

// The same as `float_task`, for the matmuls that take a whole block at once: the widened one and the integer one.
INLINE void block_task(const linear_job *job, int64_t item) {
    const packed_weight *w = &job->o->weight;
    const int64_t multiple = w->integers ? INTEGER_ROW_MULTIPLE : TILE_ROWS;
    const int64_t block = item / job->num_groups;
    const int64_t panel = item % job->num_groups * job->group_panels;
    const int64_t first = job->num_tiles * block / job->num_blocks * multiple;
    const int64_t end = min(*job->o->rows, job->num_tiles * (block + 1) / job->num_blocks * multiple);
    _Alignas(CACHE_LINE) float sums[end - first][job->group_panels * PANEL];
    matmul t = {.x = job->x.data + first * job->x.stride, .x_stride = job->x.stride, .rows = end - first,
                .y = sums[0], .y_stride = job->group_panels * PANEL,
                .num_panels = min(job->group_panels, job->num_panels - panel), .end = job->x.width};
    if (w->integers) multiply_integers(w, panel, t);
    else multiply_widened(w, panel, t);
    for (int64_t row = first; row < end; row += TILE_ROWS) {
        t.y = sums[row - first];
        t.rows = min(TILE_ROWS, end - row);
        if (job->is_adapted) add_adapters(job->o, &t, row, panel);
        finish_tile(job, &t, row, panel);
    }
}

FUNCTION void linear_task(const void *context, int64_t item) {
    const linear_job *job = context;
    if (job->o->weight.integers || job->is_widened) block_task(job, item);
    else float_task(job, item);
}

// Writes a row of x to z, as the weight's format takes it.
FUNCTION void round_row(const void *context, int64_t row) {
    const op *o = context;
    float *z = o->z.data + row * o->z.stride;
    const float *x = o->x.data + row * o->x.stride;
    if (o->weight.format == FP8) scale_for_fp8(z, x, &o->weight);
    else if (o->weight.integers) o->weight.integers->round(z, x, &o->weight);
    else to_pairs(z, x, o->x.width);
}

// If `first` begins a run of rows that share an adapter: readies their x, and computes their x * A.
FUNCTION void narrow_task(const void *context, int64_t first) {
    const op *o = context;
    const packed_adapters *a = &o->adapters;
    if (first % NARROW_ROWS && a->slots[first - 1] == a->slots[first]) return;
    const int64_t end = end_of_run(a, first, min(*o->rows, (first / NARROW_ROWS + 1) * NARROW_ROWS));
    if (o->z.data)
        for (int64_t row = first; row < end; row++) round_row(o, row);
    if (a->slots[first] < 0) return;

    const bool is_paired = a->format == BF16_PAIRS;
    const matrix x = is_paired ? a->pairs : o->x;
    if (is_paired && o->weight.block)  // unless the weight is quantised, z holds the pairs already
        for (int64_t row = first; row < end; row++)
            to_pairs(x.data + row * x.stride, o->x.data + row * o->x.stride, o->x.width);
    const lora_factors factors = a->table[a->slots[first]];
    for (int64_t panel = 0; panel * PANEL < factors.rank; panel += 2)
        for (int64_t row = first; row < end; row += TILE_ROWS) {
            matmul t = {.x = x.data + row * x.stride, .x_stride = x.stride,
                        .y = a->narrow.data + row * a->narrow.stride + panel * PANEL, .y_stride = a->narrow.stride,
                        .rows = min(TILE_ROWS, end - row),
                        .num_panels = min(2, ceil_div(factors.rank, PANEL) - panel)};
            multiply_factor(o, t, factors.down, panel, o->x.width);
        }
    if (!is_paired) return;
    for (int64_t row = first; row < end; row++) {
        float *narrow = a->narrow.data + row * a->narrow.stride;
        to_pairs(narrow, narrow, factors.rank);
    }
}

// Divides a matmul into num_blocks * num_groups items for `linear_task`.
FUNCTION linear_job plan_linear(const op *o) {
    const int64_t rows = *o->rows;
    linear_job job = {.o = o, .x = o->z.data ? o->z : o->x};
    job.num_panels = ceil_div(o->weight.columns, PANEL);
    job.is_adapted = o->adapters.count && *o->adapters.count;
    if (o->weight.integers) {
        job.num_tiles = ceil_div(rows, INTEGER_ROW_MULTIPLE);
        job.num_blocks = ceil_div(rows, INTEGER_BLOCK_ROWS);
        job.group_panels = INTEGER_GROUP_PANELS;
        job.num_groups = ceil_div(job.num_panels, job.group_panels);
        return job;
    }
    const bool is_tall = o->weight.format == FOLDED && rows <= MOST_TALL_BATCH;
    job.num_tiles = ceil_div(rows, is_tall ? TALL_ROWS : TILE_ROWS);
    job.is_widened = can_widen(o->weight.format) && rows >= LEAST_WIDENED_ROWS;
    const int64_t tile_bytes = TILE_ROWS * job.x.width * sizeof(float);
    if (job.is_widened) job.num_blocks = ceil_div(rows, WIDENED_BLOCK_ROWS);
    else job.num_blocks = ceil_div(job.num_tiles, max(LEAST_BLOCK_TILES, BLOCK_BYTES / tile_bytes));
    job.group_panels = min(GROUP_PANELS, PANELS_BESIDE(min(rows, TILE_ROWS)));
    job.num_groups = ceil_div(job.num_panels, job.group_panels);
    return job;
}

// y = activation(x * weight + bias + what `adapters` add). `arguments` is the activation.
// Rows of y have room for whole panels. BF16_PAIRS and codes need z, to hold x once it is rounded or scaled.
FUNCTION void linear(const op *o) {
    const linear_job job = plan_linear(o);
    if (job.is_adapted) parallel_for(narrow_task, o, *o->rows);
    else if (o->z.data) parallel_for(round_row, o, *o->rows);
    parallel_for(linear_task, &job, job.num_blocks * job.num_groups);
}

#define MATMUL_KERNELS KERNEL(linear) KERNEL(fold)
