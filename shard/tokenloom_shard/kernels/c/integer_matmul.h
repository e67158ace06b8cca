// The matmul for weights that are integers, or become so through a table, by inputs that are rounded to 8 bits.
// Each instruction set's integer_*.c defines its dot product, and includes this.
//
// Few rows unpack the weights in registers, as those stream in from memory. For more, a chunk is first unpacked into L1.
#include "integer_sums.h"

// How many bytes ahead of its reading a stream fetches. For a lone row, an instruction set may name what suits its
// CPUs, by the words in a format's chunk.
enum { STREAM_LEAD = 8192 };
#ifndef LONE_ROW_LEAD
#define LONE_ROW_LEAD(words) 4096
#endif

// Some rows of x and of y, at one chunk and one panel.
typedef struct {
    const char *x;
    int64_t x_stride;
    float *y;
} tile_rows;

INLINE void start_tile(int format, int R, integer_tile *t, const tile_rows *rows, void *partials) {
    UNROLL for (int r = 0; r < R; r++) t->x[r] = (const rounded_chunk *)OPAQUE(rows->x + r * rows->x_stride);
    t->y = (void *)rows->y;
    t->partials = OPAQUE(partials);
}

// Unrolled any further, a tile would not fit the CPU's cache of decoded instructions.
#define FOR_RUNS(format, chunk)                                                                         \
    for (int64_t first = 0; first < (chunk).num_runs; first = OPAQUE(first + interleaved_runs(format))) \
        UNROLL for (int nth = 0; nth < interleaved_runs(format); nth++)

// A chunk of a panel as it is stored, and the weights that a tile fetches while it reads it.
typedef struct {
    const packed_weight *weight;
    const char *panel;
    int64_t index;
    const char *ahead;
    int64_t ahead_step;
} streamed_chunk;

// Adds a stored chunk to R rows of y.
INLINE void stream_tile(int format, int R, streamed_chunk *w, const tile_rows *rows) {
    integer_tile t;
    partial_sum partials[CHUNK_RUNS][2][INTEGER_TILE_ROWS][2];
    start_tile(format, R, &t, rows, partials);
    t.ahead = w->ahead;
    t.ahead_step = w->ahead_step;
    stored_chunk chunk = find_chunk(format, w->weight, w->panel, w->index);
    FOR_RUNS(format, chunk) {
        chunk.words = OPAQUE(chunk.words);  // or the compiler keeps the words that runs share, and spills them
        t.stored[0] = t.stored[1] = chunk;
        t.stored[1].row += sizeof(vec);
        t.stored[1].words += sizeof(vec);
        sum_run(format, R, false, &t, (run_index){first, nth});
    }
    add_chunk(format, R, false, &t, chunk.num_runs);
    w->ahead = t.ahead;
}

INLINE void unpack_chunk(int format, unpacked_chunk *restrict to, const packed_weight *w, const char *panel,
                         int64_t index) {
    _Pragma("GCC unroll 1") for (int c = 0; c < 2; c++) {
        const stored_chunk chunk = find_chunk(format, w, panel + c * sizeof(vec), index);
        FOR_RUNS(format, chunk) {
            UNROLL for (int step = 0; step < RUN_STEPS; step++)
                to->codes[first + nth][step][c] = unpack_codes(format, chunk, (run_index){first, nth}, step);
        }
        if (has_super_blocks(format)) {
            UNROLL for (int run = 0; run < CHUNK_RUNS; run++) unpack_scales(format, &to->scales[run][c], chunk, run);
            unpack_super_block(format, &to->shared[c], chunk);
        } else {
            FOR_RUNS(format, chunk) unpack_scales(format, &to->scales[first][c], chunk, first);
        }
        to->num_runs = chunk.num_runs;
    }
}

// Adds an unpacked chunk to a whole tile's rows of y, and fetches the next tile's x.
INLINE void unpacked_tile(int format, const unpacked_chunk *w, const tile_rows *rows) {
    const int R = INTEGER_TILE_ROWS;
    integer_tile t;
    partial_sum partials[CHUNK_RUNS][2][INTEGER_TILE_ROWS][2];
    start_tile(format, R, &t, rows, partials);
    t.unpacked = w;
    const int64_t next_tile = R * rows->x_stride;
    const int64_t num_runs = has_super_blocks(format) ? CHUNK_RUNS : w->num_runs;
    _Pragma("GCC unroll 1") for (int64_t run = 0; run < num_runs; run++) {
        UNROLL for (int r = 0; r < R; r++)
            __builtin_prefetch((const char *)t.x[r] + next_tile + run * (sizeof(rounded_chunk) / CHUNK_RUNS));
        sum_run(format, R, true, &t, (run_index){run, 0});
    }
    add_chunk(format, R, true, &t, num_runs);
}

// One format's functions. Each is compiled apart, so that it gets all the registers.
typedef struct {
    void (*round_inputs)(rounded_chunk *to, const float *x, const packed_weight *w);
    void (*read_column)(float *y, int64_t width, const packed_weight *w, const char *row, int lane);
    void (*unpack_chunk)(unpacked_chunk *to, const packed_weight *w, const char *panel, int64_t index);
    void (*unpacked_tile)(const unpacked_chunk *w, const tile_rows *rows);
    void (*stream_tiles[4])(streamed_chunk *w, const tile_rows *rows);  // for 1 row, 2, 4 and 8
} format_functions;

#define DEFINE_STREAM(F, R)                                                    \
    FUNCTION void stream_##F##_##R(streamed_chunk *w, const tile_rows *rows) { \
        if (R <= INTEGER_TILE_ROWS) stream_tile(F, R, w, rows);                \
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
    FUNCTION void tile_##F(const unpacked_chunk *w, const tile_rows *rows) { unpacked_tile(F, w, rows); }    \
    DEFINE_STREAM(F, 1) DEFINE_STREAM(F, 2) DEFINE_STREAM(F, 4) DEFINE_STREAM(F, 8)
#define LIST_FORMAT(F) \
    [F] = {round_##F, read_##F, unpack_##F, tile_##F, {stream_##F##_1, stream_##F##_2, stream_##F##_4, stream_##F##_8}},
FOR_INTEGER_FORMATS(DEFINE_FORMAT)
static const format_functions by_format[] = {FOR_INTEGER_FORMATS(LIST_FORMAT)};

INLINE tile_rows find_rows(const integer_matmul *m, int64_t row, int64_t index, int64_t panel) {
    return (tile_rows){.x = m->x + row * m->x_stride + index * sizeof(rounded_chunk), .x_stride = m->x_stride,
                       .y = m->y + (row * INTEGER_GROUP_PANELS + panel) * PANEL};
}

// Takes the rows from `first` on through the weights in the order of memory. Their tiles share out the fetching.
FUNCTION void stream_rows(const integer_matmul *m, int64_t first) {
    const packed_weight *w = m->weight;
    const int64_t count = m->rows - first;
    const int64_t num_tiles = count / INTEGER_TILE_ROWS + __builtin_popcount(count % INTEGER_TILE_ROWS);
    const int64_t words = chunk_words(w->format, w->block);
    const int64_t chunk_bytes = words * WORD_BYTES;
    const int64_t lead = count == 1 ? LONE_ROW_LEAD(words) : STREAM_LEAD;
    streamed_chunk chunk = {.weight = w, .ahead_step = chunk_bytes / (num_tiles * count_fetches(w->format))};
    for (int64_t p = 0; p < m->num_panels; p++) {
        chunk.panel = m->panels + p * w->panel_bytes;
        for (chunk.index = 0; chunk.index * CHUNK < w->depth; chunk.index++) {
            chunk.ahead = chunk.panel + chunk.index * chunk_bytes + lead;
            for (int64_t row = first, log_rows; row < m->rows; row += 1 << log_rows) {
                log_rows = 31 - __builtin_clz(min(INTEGER_TILE_ROWS, m->rows - row));
                const tile_rows rows = find_rows(m, row, chunk.index, p);
                by_format[w->format].stream_tiles[log_rows](&chunk, &rows);
            }
        }
    }
}

// Takes the first tiles through one chunk after another, so that each chunk is unpacked once and stays in L1.
FUNCTION void multiply_tiles(const integer_matmul *m, int64_t num_tiles) {
    const packed_weight *w = m->weight;
    const format_functions *f = &by_format[w->format];
    const int64_t chunk_bytes = chunk_words(w->format, w->block) * WORD_BYTES;
    const int64_t share = ceil_div(chunk_bytes, num_tiles * CACHE_LINE) * CACHE_LINE;  // that each tile fetches
    unpacked_chunk chunks[m->num_panels];
    for (int64_t index = 0; index * CHUNK < w->depth; index++) {
        for (int64_t p = 0; p < m->num_panels; p++) f->unpack_chunk(&chunks[p], w, m->panels + p * w->panel_bytes, index);
        // After a panel's last chunk comes the first of the panel that takes its place in the next task.
        const bool is_last = (index + 1) * CHUNK >= w->depth;
        const char *next = m->panels + (is_last ? m->num_panels * w->panel_bytes : (index + 1) * chunk_bytes);
        for (int64_t tile = 0; tile < num_tiles; tile++)
            for (int64_t p = 0; p < m->num_panels; p++) {
                for (int64_t i = 0; i < share; i += CACHE_LINE) fetch(next + p * w->panel_bytes + tile * share + i);
                const tile_rows rows = find_rows(m, tile * INTEGER_TILE_ROWS, index, p);
                f->unpacked_tile(&chunks[p], &rows);
            }
    }
}

// Beyond so many tiles, it pays to unpack a chunk once for them all. The first formats take a mask or less for a step.
INLINE int64_t most_streamed_tiles(int format) {
    return format == Q4_0 || format == Q4_K || format == Q8_0 || format == INT8 ? 6 : 3;
}

FUNCTION void multiply_any(const integer_matmul *m) {
    memset(m->y, 0, m->rows * INTEGER_GROUP_PANELS * PANEL * sizeof(float));
    const int64_t num_tiles = m->rows / INTEGER_TILE_ROWS;
    if (num_tiles <= most_streamed_tiles(m->weight->format)) return stream_rows(m, 0);
    multiply_tiles(m, num_tiles);
    if (m->rows % INTEGER_TILE_ROWS) stream_rows(m, num_tiles * INTEGER_TILE_ROWS);
}

FUNCTION void round_any(void *to, const float *x, const packed_weight *w) {
    by_format[w->format].round_inputs(to, x, w);
}

FUNCTION void read_any(float *y, int64_t width, const packed_weight *w, int64_t column) {
    const char *row = w->data + column / PANEL * w->panel_bytes + column % PANEL / LANES * sizeof(vec);
    by_format[w->format].read_column(y, width, w, row, column % LANES);
}

const integer_kernels INTEGER_KERNELS = {.round = round_any, .multiply = multiply_any, .read = read_any};
