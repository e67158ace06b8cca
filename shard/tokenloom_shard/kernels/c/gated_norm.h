// An RMS norm of each head, whose result a gate then weighs.
#pragma once
#include "activations.h"

typedef struct {
    const float *gains;
    int64_t head_dim, has_silu;
    double epsilon;
} gated_norm_arguments;

FUNCTION void gated_norm_row(const void *context, int64_t row) {
    const op *o = context;
    const gated_norm_arguments *a = o->arguments;
    const int64_t width = a->head_dim;
    for (int64_t start = 0; start < o->x.width; start += width) {
        const float *x = o->x.data + row * o->x.stride + start;
        const float *gates = o->z.data + row * o->z.stride + start;
        float *y = o->y.data + row * o->y.stride + start;
        const float scale = 1 / sqrtf(dot(x, x, width) / width + (float)a->epsilon);
        for (int64_t i = 0; i < width; i += LANES) {
            const vec gate = load_or(gates, i, width, 0);
            const vec normed = load_or(x, i, width, 0) * scale * load_or(a->gains, i, width, 0);
            const vec gated = weigh_by_sigmoid(a->has_silu ? normed * gate : normed, gate);
            if (i + LANES <= width) store(y + i, gated);
            else memcpy(y + i, &gated, (width - i) * sizeof(float));
        }
    }
}

// y = the RMS norm of each head of x, times the gains, times the SiLU or the sigmoid of z.
FUNCTION void gated_norm(const op *o) { parallel_for(gated_norm_row, o, *o->rows); }
