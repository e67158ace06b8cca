// The activations of MLPs, on vectors.
#pragma once
#include "vector.h"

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
