// The matmul for weights that are integers, or become so through a table, by inputs that are rounded to 8 bits.
// Each instruction set's integer_*.c defines its dot product, and includes this.
//
// One row or two meet the weights as those stream in from memory. For more, a chunk is first unpacked into L1.
#include "integer_sums.h"

// How many bytes ahead of its reading a stream fetches, for a format whose chunks take so many words.
#ifndef STREAM_LEAD
#define STREAM_LEAD(words) 4096
#endif

// Super-blocks have their runs in different bits of the same words, so each run gets code of its own.
#define FOR_RUNS(format, chunk, ...)                                                         \
    if (has_super_blocks(format)) {                                                          \
        UNROLL for (int run = 0; run < CHUNK_RUNS; run++) __VA_ARGS__                        \
    } else {                                                                                 \
        _Pragma("GCC unroll 1") for (int run = 0; run < (chunk).num_runs; run++) __VA_ARGS__ \
    }

// Fetches the share of the weights ahead that falls to one run of one vector. The lines are fetched in order and at an
// even pace, however the format scatters a run's codes. Otherwise the CPU's own prefetcher loses the stream.
INLINE void fetch_share(int format, const char *chunk, int share) {
    const int shares = 2 * CHUNK_RUNS;
    const int lines = ceil_div(chunk_words(format, RUN) * WORD_BYTES, CACHE_LINE);
    const char *ahead = chunk + STREAM_LEAD(chunk_words(format, RUN));
    if (has_super_blocks(format)) {
        UNROLL for (int line = lines * share / shares; line < lines * (share + 1) / shares; line++)
            __builtin_prefetch(ahead + line * CACHE_LINE);
    } else {  // `share` is no constant here, so each takes as many lines
        UNROLL for (int line = 0; line < ceil_div(lines, shares); line++)
            __builtin_prefetch(ahead + share * (lines * CACHE_LINE / shares) + line * CACHE_LINE);
    }
}

// Multiplies R rows by a panel, which is unpacked in registers. With so few, memory sets the pace.
INLINE void stream_panel(int format, int R, const integer_matmul *m, int64_t panel) {
    const packed_weight *w = m->weight;
    const char *words = m->panels + panel * w->panel_bytes;
    integer_tile t = {0};
    UNROLL for (int r = 0; r < R; r++) t.x[r] = (const rounded_chunk *)(m->x + r * m->x_stride);
    for (int64_t index = 0; index * CHUNK < w->depth; index++) {
        const stored_chunk chunks[2] = {find_chunk(format, w, words, index),
                                        find_chunk(format, w, words + sizeof(vec), index)};
        FOR_RUNS(format, chunks[0], {
            UNROLL for (int c = 0; c < 2; c++) {
                unpacked_run unpacked;
                fetch_share(format, chunks[0].words, 2 * run + c);
                unpack_run(format, &unpacked, chunks[c], run);
                add_run(format, R, 1, &t, c, &unpacked, run);
            }
        })
        if (has_super_blocks(format)) {
            super_block shared[2];
            UNROLL for (int c = 0; c < 2; c++) unpack_super_block(format, &shared[c], chunks[c]);
            add_super_block(format, R, &t, shared);
        }
        UNROLL for (int r = 0; r < R; r++) t.x[r]++;
    }
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < 2; c++) store(m->y + r * m->y_stride + panel * PANEL + c * LANES, t.totals[r][c]);
}

// A chunk of a panel, unpacked once for many rows.
typedef struct {
    unpacked_run runs[CHUNK_RUNS][2];
    super_block shared[2];
    int num_runs;
    const char *ahead;   // the weights that its tiles fetch meanwhile
    int64_t ahead_step;  // the bytes of them that a tile fetches during a run
} unpacked_chunk;

INLINE void unpack_chunk(int format, unpacked_chunk *restrict to, const packed_weight *w, const char *panel,
                         int64_t index) {
    _Pragma("GCC unroll 1") for (int c = 0; c < 2; c++) {
        const stored_chunk chunk = find_chunk(format, w, panel + c * sizeof(vec), index);
        FOR_RUNS(format, chunk, { unpack_run(format, &to->runs[run][c], chunk, run); })
        if (has_super_blocks(format)) unpack_super_block(format, &to->shared[c], chunk);
        to->num_runs = chunk.num_runs;
    }
}

// Adds a chunk to R rows of y.
INLINE void multiply_tile(int format, int R, unpacked_chunk *w, const char *x, int64_t x_stride, float *y,
                          int64_t y_stride) {
    integer_tile t;
    UNROLL for (int r = 0; r < R; r++) {
        t.x[r] = (const rounded_chunk *)OPAQUE(x + r * x_stride);
        UNROLL for (int c = 0; c < 2; c++) {
            t.sums[r][c] = broadcast(0);
            t.totals[r][c] = load(y + r * y_stride + c * LANES);
        }
    }
    const char *ahead = w->ahead, *goal = ahead;
    _Pragma("GCC unroll 1") for (int64_t run = 0; run < w->num_runs; run++) {
        for (goal += w->ahead_step; ahead < goal; ahead += CACHE_LINE) fetch(ahead);
        const int64_t next_tiles_share = R * x_stride + run * (sizeof(rounded_chunk) / CHUNK_RUNS);
        UNROLL for (int r = 0; r < R; r++) __builtin_prefetch((const char *)t.x[r] + next_tiles_share);
        add_run(format, R, 2, &t, 0, w->runs[run], run);
    }
    w->ahead = goal;
    if (has_super_blocks(format)) add_super_block(format, R, &t, w->shared);
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < 2; c++) store(y + r * y_stride + c * LANES, t.totals[r][c]);
}

// One format's functions. Each is compiled apart, so that it gets all the registers.
typedef struct {
    void (*round_inputs)(rounded_chunk *to, const float *x, const packed_weight *w);
    void (*read_column)(float *y, int64_t width, const packed_weight *w, const char *row, int lane);
    void (*unpack_chunk)(unpacked_chunk *to, const packed_weight *w, const char *panel, int64_t index);
    // These are for 1 row, 2, 4 and 8.
    void (*streams[2])(const integer_matmul *m, int64_t panel);
    void (*tiles[4])(unpacked_chunk *w, const char *x, int64_t x_stride, float *y, int64_t y_stride);
} format_functions;

#define DEFINE_STREAM(F, R) \
    FUNCTION void stream_##F##_##R(const integer_matmul *m, int64_t panel) { stream_panel(F, R, m, panel); }
#define DEFINE_TILE(F, R)                                                                                          \
    FUNCTION void tile_##F##_##R(unpacked_chunk *w, const char *x, int64_t x_stride, float *y, int64_t y_stride) { \
        if (R <= INTEGER_TILE_ROWS) multiply_tile(F, R, w, x, x_stride, y, y_stride);                              \
    }
#define DEFINE_FORMAT(F)                                                                                     \
    FUNCTION void round_##F(rounded_chunk *to, const float *x, const packed_weight *w) {                     \
        round_inputs(F, to, x, w);                                                                           \
    }                                                                                                        \
    FUNCTION void read_##F(float *y, int64_t width, const packed_weight *w, const char *row, int lane) {     \
        read_column(F, y, width, w, row, lane);                                                              \
    }                                                                                                        \
    FUNCTION void unpack_##F(unpacked_chunk *to, const packed_weight *w, const char *panel, int64_t index) { \
        unpack_chunk(F, to, w, panel, index);                                                                \
    }                                                                                                        \
    DEFINE_STREAM(F, 1) DEFINE_STREAM(F, 2)                                                                  \
    DEFINE_TILE(F, 1) DEFINE_TILE(F, 2) DEFINE_TILE(F, 4) DEFINE_TILE(F, 8)
#define LIST_FORMAT(F)                                                        \
    [F] = {round_##F, read_##F, unpack_##F, {stream_##F##_1, stream_##F##_2}, \
           {tile_##F##_1, tile_##F##_2, tile_##F##_4, tile_##F##_8}},
FOR_INTEGER_FORMATS(DEFINE_FORMAT)
static const format_functions by_format[] = {FOR_INTEGER_FORMATS(LIST_FORMAT)};

// Takes all the rows through one chunk after another, so that each chunk is unpacked once and stays in L1.
FUNCTION void multiply_rows(const integer_matmul *m) {
    const packed_weight *w = m->weight;
    const format_functions *f = &by_format[w->format];
    const int64_t chunk_bytes = chunk_words(w->format, w->block) * WORD_BYTES;
    const int64_t num_tiles = m->rows / INTEGER_TILE_ROWS + __builtin_popcount(m->rows % INTEGER_TILE_ROWS);
    unpacked_chunk chunks[m->num_panels];
    for (int64_t row = 0; row < m->rows; row++)
        memset(m->y + row * m->y_stride, 0, m->num_panels * PANEL * sizeof(float));

    for (int64_t index = 0; index * CHUNK < w->depth; index++) {
        // After a panel's last chunk comes the first of the panel that takes its place in the next task.
        const bool is_last = (index + 1) * CHUNK >= w->depth;
        const int64_t next = is_last ? m->num_panels * w->panel_bytes : (index + 1) * chunk_bytes;
        for (int64_t p = 0; p < m->num_panels; p++) {
            const char *panel = m->panels + p * w->panel_bytes;
            f->unpack_chunk(&chunks[p], w, panel, index);
            chunks[p].ahead = panel + next;
            chunks[p].ahead_step = ceil_div(chunk_bytes, num_tiles * CHUNK_RUNS);
        }
        for (int64_t row = 0, log_rows; row < m->rows; row += 1 << log_rows) {
            log_rows = 31 - __builtin_clz(min(INTEGER_TILE_ROWS, m->rows - row));
            const char *x = m->x + row * m->x_stride + index * sizeof(rounded_chunk);
            for (int64_t p = 0; p < m->num_panels; p++)
                f->tiles[log_rows](&chunks[p], x, m->x_stride, m->y + row * m->y_stride + p * PANEL, m->y_stride);
        }
    }
}

FUNCTION void multiply_any(const integer_matmul *m) {
    if (m->rows > 2) return multiply_rows(m);
    for (int64_t p = 0; p < m->num_panels; p++) by_format[m->weight->format].streams[m->rows - 1](m, p);
}

FUNCTION void round_any(void *to, const float *x, const packed_weight *w) {
    by_format[w->format].round_inputs(to, x, w);
}

FUNCTION void read_any(float *y, int64_t width, const packed_weight *w, int64_t column) {
    const char *row = w->data + column / PANEL * w->panel_bytes + column % PANEL / LANES * sizeof(vec);
    by_format[w->format].read_column(y, width, w, row, column % LANES);
}

const integer_kernels INTEGER_KERNELS = {.round = round_any, .multiply = multiply_any, .read = read_any};
