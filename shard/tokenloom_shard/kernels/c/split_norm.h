// RMS norms in two halves, between which the ranks can add up their terms.
#pragma once
#include "vector.h"

// As `SplitNorm`.
typedef struct {
    const int32_t (*parts)[2];
    const float *shares, *gains;
    double epsilon;
} split_norm;

FUNCTION void mean_squares_of_row(const void *context, int64_t row) {
    const op *o = context;
    const split_norm *n = o->arguments;
    const float *x = o->x.data + row * o->x.stride;
    for (int64_t part = 0; part < o->y.width; part++) {
        const float *first = x + n->parts[part][0];
        const int64_t count = n->parts[part][1] - n->parts[part][0];
        o->y.data[row * o->y.stride + part] = dot(first, first, count) * n->shares[part];
    }
}

// y = this rank's term of the mean square of each part of x. The arguments are a `split_norm`.
FUNCTION void mean_squares(const op *o) { parallel_for(mean_squares_of_row, o, *o->rows); }

FUNCTION void scale_parts_of_row(const void *context, int64_t row) {
    const op *o = context;
    const split_norm *n = o->arguments;
    float *restrict x = o->x.data + row * o->x.stride;
    for (int64_t part = 0; part < o->z.width; part++) {
        const float scale = 1 / sqrtf(o->z.data[row * o->z.stride + part] + (float)n->epsilon);
        const int64_t end = n->parts[part][1];
        for (int64_t i = n->parts[part][0]; i < end; i++) x[i] = x[i] * scale * n->gains[i];
    }
}

// Norms each part of x in place, by the mean squares in z. The arguments are a `split_norm`.
FUNCTION void scale_parts(const op *o) { parallel_for(scale_parts_of_row, o, *o->rows); }

#define SPLIT_NORM_KERNELS KERNEL(mean_squares) KERNEL(scale_parts)
