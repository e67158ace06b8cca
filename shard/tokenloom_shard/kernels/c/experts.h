// A mixture of experts. Each expert takes the rows that chose it as one matmul, and they are added in index order.
#pragma once
#include "linear.h"

enum { NOT_CHOSEN = -1 };

// Replaces a row's scores with the weight of each expert that it chooses, and clears its output.
// Ties go to the lower index.
FUNCTION void route_row(const void *context, int64_t row) {
    const op *o = context;
    const int64_t count = o->z.width;
    float *scores = o->z.data + row * o->z.stride;
    float peak = 0;
    bool is_chosen[count];
    memset(is_chosen, 0, sizeof is_chosen);
    for (int64_t choice = 0; choice < o->num_chosen; choice++) {
        int64_t best = -1;
        for (int64_t e = 0; e < count; e++)
            if (!is_chosen[e] && (best < 0 || scores[e] > scores[best])) best = e;
        is_chosen[best] = true;
        if (choice == 0) peak = scores[best];
    }
    float total = 0;
    for (int64_t e = 0; e < count; e++) {
        if (o->normalizes && !is_chosen[e]) continue;
        scores[e] = expf(scores[e] - peak);
        total += scores[e];
    }
    for (int64_t e = 0; e < count; e++) scores[e] = is_chosen[e] ? scores[e] / total : NOT_CHOSEN;
    memset(o->y.data + row * o->y.stride, 0, o->y.width * sizeof(float));
}

// One expert's work.
typedef struct {
    const op *o, *gated, *down;
    const int32_t *rows;  // those that chose it
    int64_t expert;
} expert_job;

FUNCTION void gather_row(const void *context, int64_t i) {
    const expert_job *job = context;
    const matrix from = job->o->x;
    const matrix to = job->gated->x;
    memcpy(to.data + i * to.stride, from.data + job->rows[i] * from.stride, from.width * sizeof(float));
}

FUNCTION void add_row(const void *context, int64_t i) {
    const expert_job *job = context;
    const op *o = job->o;
    const int64_t row = job->rows[i];
    const int64_t width = o->y.width;
    const float weight = o->z.data[row * o->z.stride + job->expert];
    const float *from = job->down->y.data + i * job->down->y.stride;
    float *restrict y = o->y.data + row * o->y.stride;
    for (int64_t k = 0; k < width; k++) y[k] += weight * from[k];
}

// y = the weighted sum of `num_chosen` experts, chosen by the scores in z. With `normalizes`, their weights sum to 1.
// `matmuls` are the first expert's two, whose weights the others' follow. Needs scratch for a number per row.
FUNCTION void experts(const op *o) {
    op matmuls[2];
    memcpy(matmuls, o->matmuls, sizeof matmuls);
    int32_t *rows = o->scratch;
    parallel_for(route_row, o, *o->rows);
    expert_job job = {.o = o, .gated = &matmuls[0], .down = &matmuls[1], .rows = rows};
    for (; job.expert < o->z.width; job.expert++) {
        int32_t count = 0;
        for (int32_t row = 0; row < *o->rows; row++)
            if (o->z.data[row * o->z.stride + job.expert] != NOT_CHOSEN) rows[count++] = row;
        parallel_for(gather_row, &job, count);
        for (op *each = matmuls; each < matmuls + 2; each++) {
            each->rows = &count;
            if (count) each->run(each);
            packed_weight *w = &each->weight;
            w->data += w->columns / PANEL * w->panel_bytes;  // on to the next expert's
        }
        parallel_for(add_row, &job, count);
    }
}
