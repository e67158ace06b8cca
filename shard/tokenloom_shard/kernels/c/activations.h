// Activation functions, for matmuls and gates.
#pragma once
#include "vector.h"

enum function { IDENTITY, SOFT_CAP, GELU, TANH_GELU, SILU, RELU2, CLAMPED_SILU };

// What a matmul does to its sums. See `Activation` in `operands/weights.py`.
typedef struct {
    int32_t function, is_gated;
    float limit, alpha;
} activation;

// These two keep NaN.
INLINE vec no_less_than(vec x, float least) { return MAXIMUM(splat(least), x); }
INLINE vec no_more_than(vec x, float most) { return -no_less_than(-x, -most); }

// x * sigmoid(t)
INLINE vec weigh_by_sigmoid(vec x, vec t) {
    vec e = exp2_negative(minus_magnitude(t) * LOG2_E);
    return x * choose((bits)(t < 0), e, splat(1)) / (1 + e);
}

INLINE vec silu(vec x) { return weigh_by_sigmoid(x, x); }
INLINE vec tanh_gelu(vec x) { return weigh_by_sigmoid(x, x * FMA(x * x, splat(0.0713548163f), splat(1.59576912f))); }

// x * P(Z < x), within 5e-7. The polynomial is a minimax fit of log2 P(Z > t), weighted by its effect on the result.
INLINE vec exact_gelu(vec x) {
    const vec t = magnitude(x);
    vec p = FMA(splat(-4.78837389e-4f), t, splat(7.12685942e-3f));
    p = FMA(p, t, splat(-5.19444913e-2f));
    p = FMA(p, t, splat(-4.59848740e-1f));
    p = FMA(p, t, splat(-1.15086373f));
    p = FMA(p, t, splat(-1.00002447f));
    return FMA(-t, exp2_negative(p), MAXIMUM(x, splat(0)));
}

INLINE float softplus(float x) { return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x))); }

// What is left of a recurrent state after a time step. Very little counts as 0, since subnormal numbers are slow.
INLINE float decay_over(float time_step, float rate) {
    const float decay = expf(-rate * time_step);
    return decay < 0x1p-64f ? 0 : decay;
}

INLINE vec apply_function(activation a, vec x) {
    switch (a.function) {
    case SOFT_CAP: return soft_cap(x, a.limit);
    case GELU: return exact_gelu(x);
    case TANH_GELU: return tanh_gelu(x);
    case SILU: return silu(x);
    case RELU2: return no_less_than(x, 0) * no_less_than(x, 0);
    case CLAMPED_SILU: return weigh_by_sigmoid(no_more_than(x, a.limit), no_more_than(x, a.limit) * a.alpha);
    default: return x;
    }
}

INLINE vec apply_gate(activation a, vec gate, vec up) {
    if (a.function == CLAMPED_SILU) up = no_more_than(no_less_than(up, -a.limit), a.limit) + 1;
    return apply_function(a, gate) * up;
}
