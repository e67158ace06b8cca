// A mixture of experts. Each expert takes the rows that chose it as one matmul, and they are added in index order.
//
// The rows' choices are sorted by expert, which gives each a place. Experts then run in waves of neighbours, whose
// matmuls share one parallel region: a decoding step has a row or two for each of many small experts.
#pragma once
#include "linear.h"
#include "routing.h"

enum { WAVE_ROWS = 128 };  // more would push a wave's activations out of the cache. A lone expert may have more

// The arguments of `experts`. A choice is numbered row * num_chosen + nth.
typedef struct {
    routing routing;
    op up, down;       // the first expert's matmuls, whose weights the others' follow. The second reads the first's y
    op gate;           // if it has a `run`: a matmul beside `up`, whose y multiplies up's
    int64_t capacity;  // the rows that their buffers have room for
    // Scratch, with a number for each choice.
    int32_t *chosen, *places;  // by choice: its expert, and its place
    float *shares;             // by choice
    int32_t *choices;          // by place
} mixture;

// One expert's part of a wave.
typedef struct {
    int32_t expert, first_row, rows;  // the rows are those of the matmuls' buffers
    op matmul;
    linear_job job;
    int64_t first_task;
} wave_member;

typedef struct {
    const op *o;
    const mixture *m;
    int64_t first_place, rows, num_members;
    wave_member members[WAVE_ROWS];
} wave;

// Routes a row, and clears its output.
FUNCTION void route_row(const void *context, int64_t row) {
    const op *o = context;
    const mixture *m = o->arguments;
    const int64_t first = row * m->routing.num_chosen;
    route(m->chosen + first, m->shares + first, o->z.data + row * o->z.stride, &m->routing);
    memset(o->y.data + row * o->y.stride, 0, o->y.width * sizeof(float));
}

// Gives each choice its place, and writes how many choices each expert has.
INLINE void sort_choices(int32_t *counts, const mixture *m, int64_t num_choices) {
    const int64_t num_experts = m->routing.num_experts;
    memset(counts, 0, num_experts * sizeof *counts);
    for (int64_t choice = 0; choice < num_choices; choice++) counts[m->chosen[choice]]++;
    int32_t next_places[num_experts];
    for (int64_t expert = 0, place = 0; expert < num_experts; place += counts[expert++]) next_places[expert] = place;
    for (int64_t choice = 0; choice < num_choices; choice++) {
        const int32_t place = next_places[m->chosen[choice]]++;
        m->places[choice] = place;
        m->choices[place] = choice;
    }
}

// Copies the input of a wave's ith row, and readies it for the first matmul.
FUNCTION void gather_row(const void *context, int64_t i) {
    const wave *w = context;
    const op *up = &w->m->up;
    const matrix from = w->o->x;
    const int64_t row = w->m->choices[w->first_place + i] / w->m->routing.num_chosen;
    memcpy(up->x.data + i * up->x.stride, from.data + row * from.stride, from.width * sizeof(float));
    if (up->z.data) round_row(up, i);
    if (w->m->gate.z.data) round_row(&w->m->gate, i);
}

// Multiplies a row of the up projection by that of a gate which ran by itself.
FUNCTION void gate_expert_row(const void *context, int64_t i) {
    const mixture *m = context;
    float *restrict y = m->up.y.data + i * m->up.y.stride;
    const float *gates = m->gate.y.data + i * m->gate.y.stride;
    for (int64_t k = 0; k < m->up.y.width; k++) y[k] *= gates[k];
}

FUNCTION void wave_task(const void *context, int64_t item) {
    const wave *w = context;
    int64_t low = 0;
    for (int64_t high = w->num_members; high - low > 1;) {
        const int64_t middle = (low + high) / 2;
        if (w->members[middle].first_task <= item) low = middle;
        else high = middle;
    }
    linear_task(&w->members[low].job, item - w->members[low].first_task);
}

INLINE void skip_rows(matrix *x, int64_t rows) {
    if (x->data) x->data += rows * x->stride;
}

// Runs one matmul of every member, each on its own rows. `first` is that of the first expert.
FUNCTION void multiply_wave(wave *w, const op *first) {
    const packed_weight *weight = &first->weight;
    int64_t num_tasks = 0;
    for (wave_member *member = w->members; member < w->members + w->num_members; member++) {
        op *matmul = &member->matmul;
        *matmul = *first;
        matmul->rows = &member->rows;
        skip_rows(&matmul->x, member->first_row);
        skip_rows(&matmul->y, member->first_row);
        skip_rows(&matmul->z, member->first_row);
        matmul->weight.data += member->expert * (weight->columns / PANEL) * weight->panel_bytes;
        if (weight->bias) matmul->weight.bias += member->expert * weight->columns;
        member->job = plan_linear(matmul);
        member->first_task = num_tasks;
        num_tasks += member->job.num_blocks * member->job.num_groups;
    }
    parallel_for(wave_task, w, num_tasks);
}

// Adds a wave's results to the output. Of the results for one row, the first one's task adds them all, in order.
FUNCTION void add_results(const void *context, int64_t i) {
    const wave *w = context;
    const mixture *m = w->m;
    const int64_t num_chosen = m->routing.num_chosen;
    int64_t choice = m->choices[w->first_place + i];
    if (choice % num_chosen && m->places[choice - 1] >= w->first_place) return;
    const int64_t row = choice / num_chosen;
    const int64_t width = w->o->y.width;
    float *restrict y = w->o->y.data + row * w->o->y.stride;
    for (; choice < (row + 1) * num_chosen && m->places[choice] < w->first_place + w->rows; choice++) {
        const float share = m->shares[choice];
        const float *result = m->down.y.data + (m->places[choice] - w->first_place) * m->down.y.stride;
        for (int64_t k = 0; k < width; k++) y[k] += share * result[k];
    }
}

// Runs the members that have gathered, and starts the next wave.
FUNCTION void run_wave(wave *w) {
    const mixture *m = w->m;
    parallel_for(gather_row, w, w->rows);
    multiply_wave(w, &m->up);
    if (m->gate.run) {
        multiply_wave(w, &m->gate);
        parallel_for(gate_expert_row, m, w->rows);
    }
    if (m->down.z.data) parallel_for(round_row, &m->down, w->rows);
    multiply_wave(w, &m->down);
    parallel_for(add_results, w, w->rows);
    w->first_place += w->rows;
    w->rows = 0;
    w->num_members = 0;
}

// y = the weighted sum of what the experts that the scores in z choose make of x. `arguments` is a `mixture`.
FUNCTION void experts(const op *o) {
    const mixture *m = o->arguments;
    int32_t counts[m->routing.num_experts];
    parallel_for(route_row, o, *o->rows);
    sort_choices(counts, m, *o->rows * m->routing.num_chosen);

    wave w;  // without an initialiser, which would clear all the members
    w.o = o;
    w.m = m;
    w.first_place = w.rows = w.num_members = 0;
    for (int64_t expert = 0; expert < m->routing.num_experts; expert++) {
        if (!counts[expert]) continue;
        if (w.rows && w.rows + counts[expert] > min(WAVE_ROWS, m->capacity)) run_wave(&w);
        wave_member *member = &w.members[w.num_members++];
        member->expert = expert;
        member->first_row = w.rows;
        member->rows = counts[expert];
        w.rows += counts[expert];
    }
    if (w.rows) run_wave(&w);
}

#define EXPERT_KERNELS KERNEL(experts)
