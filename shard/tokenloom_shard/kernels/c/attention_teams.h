// Divides a step's attention into tasks, so that sequences with a common prefix read it together.
//
// The prefix cache gives such sequences the same frames, so sorting the sequences by their page tables makes them
// neighbours. Their tokens, in that order, are cut into teams. A task takes one team through one key/value head.
#pragma once
#include <stdlib.h>

#include "attention.h"

enum {
    TEAM_ROWS = 60,        // queries that use a block of keys while it is in the CPU's cache
    TASKS_PER_THREAD = 3,  // with fewer, teams are made smaller, though they then share less
};

// The part of a page table by which a sequence is sorted. It starts with the first block that no window cuts into.
typedef struct {
    const int32_t *frames;  // `step` entries apart
    int32_t step, first_page, num_pages, sequence;
} table_view;

typedef struct {
    const op *o;
    int32_t *tokens;  // team after team
    int32_t *ends;    // of each team in `tokens`
    int64_t num_teams;
} attention_job;

INLINE table_view view_table(const paged_attention *c, int32_t sequence) {
    const int64_t first_key = first_visible(c, c->query_starts[sequence]);
    const int64_t end_key = c->last_visible[c->query_starts[sequence + 1] - 1] + 1;
    const int64_t first_page = ceil_div(first_key, BLOCK_KEYS) * BLOCK_PAGES;
    const int64_t entry = c->table_starts[sequence] + first_page * c->frames_per_page + c->frame_offset;
    const int64_t num_pages = max(0, ceil_div(end_key, PAGE_SIZE_TOKENS) - first_page);
    return (table_view){num_pages ? c->page_tables + entry : NULL, c->frames_per_page, first_page, num_pages, sequence};
}

// Orders tables as a dictionary orders words.
FUNCTION int compare_tables(const void *first, const void *second) {
    const table_view *a = first;
    const table_view *b = second;
    if (a->first_page != b->first_page) return a->first_page - b->first_page;
    const int64_t end = min(a->num_pages, b->num_pages) * a->step;
    for (int64_t i = 0; i < end; i += a->step)
        if (a->frames[i] != b->frames[i]) return a->frames[i] - b->frames[i];
    return a->num_pages - b->num_pages;
}

INLINE bool begin_alike(const table_view *a, const table_view *b) {
    return a->first_page == b->first_page && a->num_pages && b->num_pages && a->frames[0] == b->frames[0];
}

INLINE int64_t count_visible(const paged_attention *c, int64_t token) {
    return c->last_visible[token] + 1 - first_visible(c, token);
}

// Gives the work at which a team is closed so that all threads have tasks, in keys that its tokens see.
INLINE int64_t most_team_keys(const op *o) {
    const paged_attention *c = o->arguments;
    int64_t total = 0;
    for (int64_t token = 0; token < *o->rows; token++) total += count_visible(c, token);
    const int64_t num_tasks = count_threads() > 1 ? TASKS_PER_THREAD * count_threads() : 1;
    return ceil_div(total, ceil_div(num_tasks, c->kv_heads));
}

INLINE attention_job form_teams(const op *o) {
    const paged_attention *c = o->arguments;
    table_view *tables = o->scratch;
    int64_t num_tables = 0;
    for (int32_t s = 0; s < *c->num_sequences; s++)
        if (c->query_starts[s] < c->query_starts[s + 1]) tables[num_tables++] = view_table(c, s);
    qsort(tables, num_tables, sizeof *tables, compare_tables);

    attention_job job = {.o = o, .tokens = (int32_t *)(tables + num_tables)};
    job.ends = job.tokens + *o->rows;
    const int64_t most_tokens = max(1, TEAM_ROWS / (c->heads / c->kv_heads));
    const int64_t most_keys = most_team_keys(o);
    int64_t num_placed = 0;
    int64_t team_tokens = 0;  // of the team that is still open
    int64_t team_keys = 0;
    for (int64_t i = 0; i < num_tables; i++) {
        const bool next_shares = i + 1 < num_tables && begin_alike(&tables[i], &tables[i + 1]);
        const int32_t end = c->query_starts[tables[i].sequence + 1];
        for (int32_t token = c->query_starts[tables[i].sequence]; token < end; token++) {
            job.tokens[num_placed++] = token;
            team_tokens++;
            team_keys += count_visible(c, token);
            const bool is_full = team_tokens == most_tokens || team_keys >= most_keys;
            if (is_full || (token == end - 1 && !next_shares)) {
                job.ends[job.num_teams++] = num_placed;
                team_tokens = team_keys = 0;
            }
        }
    }
    return job;
}

// Moves each of a team's sequences on to the block at `start`. Its rows are consecutive, and in order of position.
INLINE void find_blocks(const paged_attention *c, key_block *blocks, const query_state *states, int64_t rows,
                        int64_t kv_head, int64_t start) {
    for (int64_t first = 0, end; first < rows; first = end, blocks++) {
        for (end = first + 1; end < rows && states[end].block == blocks;) end++;
        blocks->start = start;
        find_pages(c, blocks, kv_head, states[first].first_key, states[end - 1].end_key);
    }
}

// Takes a team's rows through their blocks. Neighbours that have keys in common are cut into tiles of even height.
INLINE int64_t attend_blocks(const paged_attention *c, int64_t rows, const float *queries, query_state *states,
                             float *gathered) {
    const int64_t width = padded_dim(c);
    int64_t keys_read = 0;
    for (int64_t first = 0, end; first < rows; first = end) {
        for (end = first + 1; end < rows && common_end(&states[end - 1], &states[end]);) end++;
        if (!visible_end(&states[first])) continue;
        for (int64_t r = first, tiles_left = ceil_div(end - first, TILE_ROWS); tiles_left; tiles_left--) {
            const int64_t height = ceil_div(end - r, tiles_left);
            keys_read += attend_tile(c, height, queries + r * width, states + r, gathered + r * width);
            r += height;
        }
    }
    return keys_read;
}

// Attends one team, for the query heads that share one key/value head. A row is one such head of one token.
FUNCTION void attend_team(const void *context, int64_t item) {
    const attention_job *job = context;
    const op *o = job->o;
    const paged_attention *c = o->arguments;
    const int64_t team = item % job->num_teams;
    const int64_t kv_head = item / job->num_teams;
    const int32_t *tokens = job->tokens + (team ? job->ends[team - 1] : 0);
    const int64_t num_tokens = job->tokens + job->ends[team] - tokens;
    const int64_t group = c->heads / c->kv_heads;
    const int64_t rows = num_tokens * group;
    const int64_t width = padded_dim(c);

    const int64_t value_panel_bytes = steps(c->format, PAGE_SIZE_TOKENS) * step_bytes(c->format);
    const char *value_panels[width / PANEL];
    for (int64_t p = 0; p < width / PANEL; p++) value_panels[p] = c->data + half_page_bytes(c) + p * value_panel_bytes;

    _Alignas(CACHE_LINE) float queries[rows][width], gathered[rows][width];
    query_state states[rows];
    key_block blocks[num_tokens];  // one for each sequence
    memset(gathered, 0, sizeof gathered);
    int64_t num_blocks = 0;
    int64_t first_key = INT64_MAX;
    int64_t end_key = 0;
    for (int64_t t = 0; t < num_tokens; t++) {
        const int64_t sequence = c->sequence_indices[tokens[t]];
        if (!t || sequence != blocks[num_blocks - 1].sequence) {
            blocks[num_blocks].sequence = sequence;
            blocks[num_blocks++].value_panels = value_panels;
        }
        for (int64_t h = 0, r = t * group; h < group; h++, r++) {
            states[r] = start_query(o, tokens[t], kv_head * group + h, queries[r]);
            states[r].block = &blocks[num_blocks - 1];
        }
        first_key = min(first_key, states[t * group].first_key);
        end_key = max(end_key, states[t * group].end_key);
    }

    int64_t keys_read = 0;
    for (int64_t start = first_key / BLOCK_KEYS * BLOCK_KEYS; start < end_key; start += BLOCK_KEYS) {
        find_blocks(c, blocks, states, rows, kv_head, start);
        keys_read += attend_blocks(c, rows, queries[0], states, gathered[0]);
    }
    if (o->z.data) o->z.data[tokens[0] * o->z.stride + kv_head] = keys_read;

    for (int64_t t = 0; t < num_tokens; t++)
        for (int64_t h = 0, r = t * group; h < group; h++, r++)
            finish_query(o, tokens[t], kv_head * group + h, &states[r], gathered[r]);
}

// y = attention of the queries in x over the cache. The arguments are a `paged_attention`. Each row needs scratch for a
// `table_view` and two int32. If there is a z, z[a team's first token][key/value head] = the keys that the task read.
FUNCTION void attend(const op *o) {
    const paged_attention *c = o->arguments;
    const attention_job job = form_teams(o);
    parallel_for(attend_team, &job, job.num_teams * c->kv_heads);
}

#define ATTENTION_KERNELS KERNEL(rotate_and_store) KERNEL(attend)
