// A mixture of experts. Each expert takes the rows that chose it as one product, and they are added in index order.
#pragma once
#include "linear.h"

enum { NOT_CHOSEN = -1 };

// Replaces a row's scores with the weight of each expert that it chooses. Ties go to the lower index.
FUNCTION void route_row(const void *context, int64_t row) {
    const op *o = context;
    const int64_t count = o->z.width;
    float *scores = o->z.data + row * o->z.stride, peak = 0, total = 0;
    bool is_chosen[count];
    memset(is_chosen, 0, sizeof is_chosen);
    for (int64_t turn = 0; turn < o->scalar; turn++) {
        int64_t best = -1;
        for (int64_t e = 0; e < count; e++)
            if (!is_chosen[e] && (best < 0 || scores[e] > scores[best])) best = e;
        is_chosen[best] = true;
        if (!turn) peak = scores[best];
    }
    for (int64_t e = 0; e < count; e++)
        if (is_chosen[e] || !o->factor) total += scores[e] = expf(scores[e] - peak);
    for (int64_t e = 0; e < count; e++) scores[e] = is_chosen[e] ? scores[e] / total : NOT_CHOSEN;
    memset(o->y.data + row * o->y.stride, 0, o->y.width * sizeof(float));
}

typedef struct {
    const op *o, *gated, *down;
    const int32_t *rows;  // those that chose it
    int64_t index;
} expert_job;

FUNCTION void gather_row(const void *context, int64_t i) {
    const expert_job *job = context;
    const matrix from = job->o->x, to = job->gated->x;
    memcpy(to.data + i * to.stride, from.data + job->rows[i] * from.stride, from.width * sizeof(float));
}

FUNCTION void add_row(const void *context, int64_t i) {
    const expert_job *job = context;
    const op *o = job->o;
    const float *from = job->down->y.data + i * job->down->y.stride;
    float *restrict y = o->y.data + job->rows[i] * o->y.stride, weight = o->z.data[job->rows[i] * o->z.stride + job->index];
    for (int64_t k = 0, width = o->y.width; k < width; k++) y[k] += weight * from[k];
}

// y = the weighted sum of `scalar` experts, chosen by the scores in z. With `factor`, their weights add up to 1.
// `table` is the first expert's two operations, whose weights the others' follow. Needs scratch for a number per row.
FUNCTION void experts(const op *o) {
    op products[2];
    int32_t count, *rows = o->scratch;
    memcpy(products, o->table, sizeof products);
    parallel_for(route_row, o, *o->rows);
    for (expert_job job = {o, products, products + 1, rows}; job.index < o->z.width; job.index++) {
        count = 0;
        for (int32_t row = 0; row < *o->rows; row++)
            if (o->z.data[row * o->z.stride + job.index] != NOT_CHOSEN) rows[count++] = row;
        parallel_for(gather_row, &job, count);
        for (op *p = products; p < products + 2; p++) {
            packed_weight *w = &p->weight;
            p->rows = &count;
            if (count) p->run(p);
            w->data += w->columns / PANEL * w->panel_bytes;
        }
        parallel_for(add_row, &job, count);
    }
}
