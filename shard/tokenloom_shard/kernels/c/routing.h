// Chooses a row's experts, and weighs them. `Routing` in `operands/experts.py` says how.
#pragma once
#include "activations.h"

typedef struct {
    int64_t num_experts, num_chosen, normalizes, is_sigmoid, num_groups, num_chosen_groups, num_terms;
    double epsilon;
    const float *correction_bias, *scales;  // or NULL
} routing;

// Writes the indices of the `count` largest values, the largest first. Ties go to the lower index, and NaN does no harm.
INLINE void find_best(int32_t *best, int64_t count, const float *values, int64_t num_values) {
    for (int64_t i = 0; i < num_values; i++) {
        if (i >= count && !(values[i] > values[best[count - 1]])) continue;
        int64_t at = min(i, count - 1);
        for (; at > 0 && values[i] > values[best[at - 1]]; at--) best[at] = best[at - 1];
        best[at] = i;
    }
}

INLINE void sort_indices(int32_t *indices, int64_t count) {
    for (int64_t i = 1; i < count; i++) {
        const int32_t index = indices[i];
        int64_t at = i;
        for (; at > 0 && indices[at - 1] > index; at--) indices[at] = indices[at - 1];
        indices[at] = index;
    }
}

// Puts the experts of all but the best groups out of reach.
INLINE void keep_best_groups(float *merits, const routing *r) {
    const int64_t size = r->num_experts / r->num_groups;
    float ratings[r->num_groups];
    for (int64_t group = 0; group < r->num_groups; group++) {
        const float *members = merits + group * size;
        int32_t pair[2] = {0, 1};
        find_best(pair, 2, members, size);
        ratings[group] = members[pair[0]] + members[pair[1]];
    }
    int32_t ranking[r->num_groups];
    find_best(ranking, r->num_groups, ratings, r->num_groups);
    for (int64_t nth = r->num_chosen_groups; nth < r->num_groups; nth++)
        for (int64_t i = 0; i < size; i++) merits[ranking[nth] * size + i] = -INFINITY;
}

// Gives the sum by which the chosen experts' weights are divided, and writes those weights to `shares`.
INLINE float weigh_by_softmax(float *shares, const int32_t *chosen, const float *scores, const routing *r) {
    float peak = scores[chosen[0]];
    for (int64_t nth = 1; nth < r->num_chosen; nth++) peak = fmaxf(peak, scores[chosen[nth]]);
    float total = 0;
    for (int64_t nth = 0; nth < r->num_chosen; nth++) {
        shares[nth] = expf(scores[chosen[nth]] - peak);
        total += shares[nth];
    }
    if (r->normalizes) return total;
    total = 0;
    for (int64_t e = 0; e < r->num_experts; e++) total += expf(scores[e] - peak);
    return total;
}

// The same, from the sigmoids of the scores.
INLINE float weigh_by_sigmoids(float *shares, const int32_t *chosen, const float *sigmoids, const routing *r) {
    float total = 0;
    for (int64_t nth = 0; nth < r->num_chosen; nth++) {
        shares[nth] = sigmoids[chosen[nth]];
        total += shares[nth];
    }
    return r->normalizes ? total + (float)r->epsilon : 1;
}

// Writes a row's experts, from the lowest index on, and each one's share of the result.
FUNCTION void route(int32_t *chosen, float *shares, const float *terms, const routing *r) {
    const int64_t count = r->num_experts;
    float scores[count + LANES];  // or their sigmoids
    float merits[count + LANES];
    for (int64_t e = 0; e < count; e += LANES) {
        vec score = load_or(terms, e, count, 0);
        for (int64_t term = 1; term < r->num_terms; term++) score += load_or(terms + term * count, e, count, 0);
        if (r->is_sigmoid) score = weigh_by_sigmoid(splat(1), score);
        store(scores + e, score);
        store(merits + e, r->correction_bias ? score + load_or(r->correction_bias, e, count, 0) : score);
    }
    if (r->num_chosen_groups < r->num_groups) keep_best_groups(merits, r);
    find_best(chosen, r->num_chosen, merits, count);
    sort_indices(chosen, r->num_chosen);

    const float total =
        r->is_sigmoid ? weigh_by_sigmoids(shares, chosen, scores, r) : weigh_by_softmax(shares, chosen, scores, r);
    for (int64_t nth = 0; nth < r->num_chosen; nth++) {
        shares[nth] /= total;
        if (r->scales) shares[nth] *= r->scales[chosen[nth]];
    }
}
