// Operations that treat each row by itself.
#pragma once
#include "activations.h"
#include "fp8.h"
#include "fold.h"

FUNCTION void embed_row(const void *context, int64_t row) {
    const op *o = context;
    const packed_weight *w = &o->weight;
    const int64_t id = o->indices[row] - (int64_t)o->first_id;
    float *y = o->y.data + row * o->y.stride;
    if (id < 0 || id >= w->columns) {
        memset(y, 0, o->y.width * sizeof(float));
        return;
    }

    if (w->integers) {
        w->integers->read(y, o->y.width, w, id);
        for (int64_t k = 0; k < o->y.width; k++) y[k] *= (float)o->scale;
        return;
    }

    const char *panel = find_panel(w, id / PANEL);
    const int64_t format = w->format == FOLDED ? PLAIN_BF16 : w->format;
    const int64_t num_groups = w->format == FOLDED ? count_groups(steps(format, w->depth)) : 0;
    vec plain[4 * num_groups + 1];
    if (num_groups) {
        unfold_panel(plain, panel, num_groups);
        panel = (const char *)plain;
    }
    for (int64_t k = 0; k < o->y.width; k++) {
        if (format == FP8) y[k] = read_fp8(w, (const uint16_t *)panel + id % PANEL, k);
        else y[k] = read_element(format, panel, packed_index(format, w->depth, k, id % PANEL));
        y[k] *= (float)o->scale;
    }
}

// y[row] = the weight's column indices[row] - first_id, times `scale`, or zeros if it has none.
// Reading it packed lets tied embeddings share the output layer's memory. Its inputs must be in order.
FUNCTION void embed(const op *o) { parallel_for(embed_row, o, *o->rows); }

// y[row] = x[indices[row]]
FUNCTION void take_rows(const op *o) {
    const int32_t *from = o->indices;
    for (int64_t row = 0; row < *o->rows; row++)
        memcpy(o->y.data + row * o->y.stride, o->x.data + from[row] * o->x.stride, o->x.width * sizeof(float));
}

// `y` may be `x`.
INLINE void rms_norm(float *y, const float *x, const float *gain, int64_t width, float epsilon) {
    const float scale = 1 / sqrtf(dot(x, x, width) / width + epsilon);
    for (int64_t i = 0; i < width; i++) y[i] = x[i] * scale * gain[i];
}

FUNCTION void norm_row(const void *context, int64_t row) {
    const op *o = context;
    const int64_t width = o->x.width;
    float *restrict x = o->x.data + row * o->x.stride;
    const float scale = o->scale;
    if (o->z.data) {
        const float *update = o->z.data + row * o->z.stride;
        for (int64_t i = 0; i < width; i++) x[i] += update[i] * scale;
    }
    rms_norm(o->y.data + row * o->y.stride, x, o->gains, width, o->epsilon);
}

// x += z * scale, if there is a z; y = rms_norm(x, epsilon) * gains.
FUNCTION void norm(const op *o) { parallel_for(norm_row, o, *o->rows); }

FUNCTION void add_row(const void *context, int64_t row) {
    const op *o = context;
    float *restrict x = o->x.data + row * o->x.stride;
    const float *update = o->z.data + row * o->z.stride;
    const float scale = o->scale;
    const float factor = o->gains ? *o->gains : 1;
    for (int64_t i = 0; i < o->x.width; i++) x[i] = (x[i] + update[i] * scale) * factor;
}

// x = (x + z * scale) * the one number in `gains`, if there is any.
FUNCTION void add(const op *o) { parallel_for(add_row, o, *o->rows); }

enum row_gate { IDENTITY_GATE, SIGMOID_GATE, SILU_GATE, GELU_GATE };

INLINE vec weigh_by_gate(enum row_gate function, vec x, vec gate) {
    switch (function) {
    case SIGMOID_GATE: return weigh_by_sigmoid(x, gate);
    case SILU_GATE: return x * silu(gate);
    case GELU_GATE: return x * tanh_gelu(gate);
    default: return x * gate;
    }
}

FUNCTION void gate_row(const void *context, int64_t row) {
    const op *o = context;
    const enum row_gate function = *(const int32_t *)o->arguments;
    const int64_t width = o->x.width;
    const bool has_one_gate = o->z.width == 1;
    const float *x = o->x.data + row * o->x.stride;
    const float *z = o->z.data + row * o->z.stride;
    float *y = o->y.data + row * o->y.stride;
    for (int64_t i = 0; i < width; i += LANES) {
        const vec gates = has_one_gate ? splat(*z) : load_or(z, i, width, 0);
        store(y + i, weigh_by_gate(function, load_or(x, i, width, 0), gates));
    }
}

// y = x * gate(z), where z has the width of x, or one column. `arguments` is an int32 that names the `row_gate`.
// The rows of y have room for whole vectors.
FUNCTION void gate_rows(const op *o) { parallel_for(gate_row, o, *o->rows); }

FUNCTION void layer_norm_row(const void *context, int64_t row) {
    const op *o = context;
    const int64_t width = o->x.width;
    const float *gain = o->gains;
    const float *bias = gain + width;
    const float *update = o->z.data + row * o->z.stride;
    float *restrict x = o->x.data + row * o->x.stride;
    for (int64_t i = 0; i < width; i++) x[i] += update[i];
    vec sums = splat(0);
    for (int64_t i = 0; i < width; i += LANES) sums += load_or(x, i, width, 0);
    const float mean = sum_lanes(sums) / width;
    vec squares = splat(0);
    for (int64_t i = 0; i < width; i += LANES) {
        vec v = load_or(x, i, width, mean) - mean;
        squares = FMA(v, v, squares);
    }
    const float scale = 1 / sqrtf(sum_lanes(squares) / width + (float)o->epsilon);
    for (int64_t i = 0; i < width; i++) x[i] = (x[i] - mean) * scale * gain[i] + bias[i];
}

// x = layer_norm(x + z, epsilon). The biases follow the `gains`.
FUNCTION void layer_norm(const op *o) { parallel_for(layer_norm_row, o, *o->rows); }

#define ROW_KERNELS KERNEL(embed) KERNEL(take_rows) KERNEL(norm) KERNEL(add) KERNEL(gate_rows) KERNEL(layer_norm)
