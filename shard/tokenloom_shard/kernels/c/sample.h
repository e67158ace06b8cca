// Reductions over the vocabulary. `reference/sampling.py` states what they mean; here the filters need no sort.
#pragma once
#include "vector.h"

enum {
    STRIDE = 256,            // logits that a draw steps over at once
    SHORT_SUM = 64 * LANES,  // terms that are summed in floats, which would lose the small ones among more
};
#define WEIGHT_ONE 0x1p40f  // the likeliest token's weight, as an integer, so that sums are exact

// Gives the largest of x, or NaN if there is one.
INLINE float peak_of(const float *x, int64_t count) {
    vec peaks = splat(-INFINITY);
    bits broken = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec v = load_or(x, i, count, -INFINITY);
        peaks = MAXIMUM(peaks, v);
        broken |= (bits)(v != v);
    }
    return sum_lanes((vec)broken) == 0 ? max_lanes(peaks) : NAN;
}

FUNCTION void logsumexp_row(const void *context, int64_t row) {
    const op *o = context;
    const float *x = o->x.data + row * o->x.stride;
    const float peak = peak_of(x, o->x.width);
    double total = 0;
    for (int64_t start = 0; start < o->x.width; start += SHORT_SUM) {
        vec sums = splat(0);
        for (int64_t i = start; i < min(o->x.width, start + SHORT_SUM); i += LANES)
            sums += exp2_negative((load_or(x, i, o->x.width, -INFINITY) - peak) * LOG2_E);
        total += sum_lanes(sums);
    }
    o->y.data[row * o->y.stride] = peak + log(total);
}

// y[row][0] = log(sum(exp(x[row])))
FUNCTION void logsumexp(const op *o) { parallel_for(logsumexp_row, o, *o->rows); }

// Integers that sort as the floats do, and back.
INLINE uint32_t sort_key(float x) { return bits_of(x + 0.0f) ^ (x < 0 ? ~0u : 1u << 31); }
INLINE float from_sort_key(uint32_t key) { return float_of(key ^ (key >> 31 ? 1u << 31 : ~0u)); }

// Finds, a few bits at a time, the logit at which the weights first sum to `wanted`, going down from the largest.
// Without weights, each logit counts as 1. It is known to be no lower than `least`, so most logits are passed over.
FUNCTION float threshold(const float *x, const float *weights, int64_t count, int64_t wanted, float least) {
    enum { DIGIT = 11, BUCKETS = 1 << DIGIT };
    uint64_t found = 0;
    for (int shift = 2 * DIGIT; shift >= 0; shift -= DIGIT) {
        int64_t buckets[BUCKETS] = {0};
        for (int64_t first = 0; first < count; first += LANES) {
            if (!REACHES(load_or(x, first, count, -INFINITY), least)) continue;
            for (int64_t i = first; i < min(count, first + LANES); i++) {
                uint64_t key = sort_key(x[i]) >> shift;
                if (key >> DIGIT == found) buckets[key % BUCKETS] += weights ? (int64_t)weights[i] : 1;
            }
        }
        int64_t digit = BUCKETS - 1;
        for (; digit && buckets[digit] < wanted; digit--) wanted -= buckets[digit];
        found = found << DIGIT | digit;
        if (from_sort_key(found << shift) > least) least = from_sort_key(found << shift);  // unless it is NaN
    }
    return from_sort_key(found);
}

// The kth largest logit is no lower than the kth largest of the peaks of disjoint sets of them.
INLINE float kth_largest(const float *x, int64_t count, int64_t k) {
    enum { SETS = 512 };
    float peaks[SETS];
    for (int64_t set = 0; set < SETS; set += LANES) {
        vec peak = splat(-INFINITY);
        for (int64_t i = set; i < count; i += SETS) peak = MAXIMUM(peak, load_or(x, i, count, -INFINITY));
        store(peaks + set, peak);
    }
    const float least = k <= SETS ? threshold(peaks, NULL, SETS, k, -INFINITY) : -INFINITY;
    return threshold(x, NULL, count, k, least);
}

// Gives the weight, or 0 for a logit below the floor. It has no branch, so that loops over it are vectorised.
INLINE int64_t kept_weight(float logit, float weight, float floor) {
    return (int64_t)weight & -(int64_t)(logit >= floor);
}

INLINE int64_t total_from(const float *x, const float *weights, int64_t count, float floor) {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) total += kept_weight(x[i], weights[i], floor);
    return total;
}

// Gives the lowest logit that top-k, top-p and min-p keep.
INLINE float find_floor(const float *x, const float *weights, int64_t count, float peak, draw_settings s) {
    float floor = -INFINITY;
    if (s.top_k && s.top_k < count) floor = kth_largest(x, count, s.top_k);
    if (s.top_p < 1) {
        const int64_t wanted = max(1, ceil(s.top_p * total_from(x, weights, count, floor)));
        float least = floor;
        for (int drop = 3; drop <= 12 && least == -INFINITY; drop += 3) {  // a guess is quick to check
            const float guess = peak - drop * s.temperature;
            if (total_from(x, weights, count, guess) >= wanted) least = guess;
        }
        floor = fmaxf(floor, threshold(x, weights, count, wanted, least));
    }
    if (s.min_p) floor = fmaxf(floor, peak + s.temperature * log(s.min_p));
    return floor;
}

// Gives the token at which the running total of the kept weights passes `uniform` of the whole.
INLINE int64_t pick_token(const float *x, const float *weights, int64_t count, float floor, double uniform) {
    const int64_t total = total_from(x, weights, count, floor);
    int64_t left = min(total - 1, uniform * total);
    int64_t token = 0;
    for (; token + STRIDE < count; token += STRIDE) {
        const int64_t part = total_from(x + token, weights + token, STRIDE, floor);
        if (part > left) break;
        left -= part;
    }
    for (;; token++) {
        left -= kept_weight(x[token], weights[token], floor);
        if (left < 0) return token;
    }
}

FUNCTION void draw_row(const void *context, int64_t row) {
    const op *o = context;
    const draw_settings s = o->settings[row];
    const int64_t count = o->x.width;
    const float *x = o->x.data + row * o->x.stride;
    const float peak = peak_of(x, count);
    float floor = -INFINITY;
    int64_t token = 0;

    if (!isfinite(peak)) {
        token = -1;
    } else if (s.temperature == 0) {
        while (x[token] != peak) token++;
    } else {
        float *weights = o->z.data + row * o->z.stride;
        const float scale = LOG2_E / s.temperature;
        for (int64_t i = 0; i < count; i += LANES)
            store(weights + i, exp2_negative((load_or(x, i, count, -INFINITY) - peak) * scale) * WEIGHT_ONE);
        floor = find_floor(x, weights, count, peak, s);
        token = pick_token(x, weights, count, floor, s.uniform);
    }
    float *result = o->y.data + row * o->y.stride;
    result[0] = token;  // exact: vocabularies are far below 2^24
    result[1] = floor;
}

// y[row] = (the token drawn from logits x[row] with settings[row], the lowest logit kept). z is scratch like x.
FUNCTION void draw(const op *o) { parallel_for(draw_row, o, *o->rows); }

#define SAMPLING_KERNELS KERNEL(logsumexp) KERNEL(draw)
