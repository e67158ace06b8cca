// Reductions over the vocabulary. `reference.py` states what they mean; here the filters need no sort.
#pragma once
#include "vector.h"

enum { STRIDE = 256 };  // logits that a draw steps over at once
#define WEIGHT_ONE 0x1p40f  // the likeliest token's weight, as an integer, so that sums are exact

// The largest of x, or NaN if there is one.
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
    const float *x = o->x.data + row * o->x.stride, peak = peak_of(x, o->x.width);
    double total = 0;
    for (int64_t start = 0; start < o->x.width; start += 64 * LANES) {  // short float sums keep the small terms
        vec sums = splat(0);
        for (int64_t i = start; i < min(o->x.width, start + 64 * LANES); i += LANES)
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

// The logit at which, going down from the largest, the weights first add up to `wanted`, found a few bits at a time.
// Without weights, each logit counts as 1. It is known to be no lower than `least`, so most logits are passed over.
FUNCTION float threshold(const float *x, const float *weights, int64_t count, int64_t wanted, float least) {
    enum { DIGIT = 11, BUCKETS = 1 << DIGIT };
    uint64_t found = 0;
    for (int shift = 2 * DIGIT; shift >= 0; shift -= DIGIT) {
        int64_t buckets[BUCKETS] = {0}, digit = BUCKETS - 1;
        for (int64_t first = 0; first < count; first += LANES) {
            if (!REACHES(load_or(x, first, count, -INFINITY), least)) continue;
            for (int64_t i = first; i < min(count, first + LANES); i++) {
                uint64_t key = sort_key(x[i]) >> shift;
                if (key >> DIGIT == found) buckets[key % BUCKETS] += weights ? (int64_t)weights[i] : 1;
            }
        }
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
    return threshold(x, NULL, count, k, k <= SETS ? threshold(peaks, NULL, SETS, k, -INFINITY) : -INFINITY);
}

INLINE int64_t total_from(const float *x, const float *weights, int64_t count, float floor) {
    int64_t total = 0;
    for (int64_t i = 0; i < count; i++) total += (int64_t)weights[i] & -(int64_t)(x[i] >= floor);
    return total;
}

typedef struct {
    double temperature, top_k, top_p, min_p, uniform;
} draw_settings;

FUNCTION void draw_row(const void *context, int64_t row) {
    const op *o = context;
    const draw_settings s = ((const draw_settings *)o->table)[row];
    const int64_t count = o->x.width;
    const float *x = o->x.data + row * o->x.stride, peak = peak_of(x, count);
    float *result = o->y.data + row * o->y.stride, *weights = o->z.data + row * o->z.stride, floor = -INFINITY;
    int64_t token = isfinite(peak) ? 0 : -1;

    if (token == 0 && s.temperature == 0) {
        while (x[token] != peak) token++;
    } else if (token == 0) {
        const float scale = LOG2_E / s.temperature;
        for (int64_t i = 0; i < count; i += LANES)
            store(weights + i, exp2_negative((load_or(x, i, count, -INFINITY) - peak) * scale) * WEIGHT_ONE);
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
        int64_t total = total_from(x, weights, count, floor), left = min(total - 1, s.uniform * total);
        for (int64_t part; token + STRIDE < count; token += STRIDE, left -= part)
            if ((part = total_from(x + token, weights + token, STRIDE, floor)) > left) break;
        while ((left -= (int64_t)weights[token] & -(int64_t)(x[token] >= floor)) >= 0) token++;
    }
    result[0] = token;  // exact: vocabularies are far below 2^24
    result[1] = floor;
}

// y[row] = (the token drawn from logits x[row] with settings table[row], the lowest logit kept). z is scratch like x.
FUNCTION void draw(const op *o) { parallel_for(draw_row, o, *o->rows); }
