// The matmul for weights that are integers, or become so through a table, by inputs that are rounded to 8 bits.
// Each instruction set's integer_*.c defines its dot product, and includes this.
//
// For a few rows, weights are unpacked in registers as they stream in from memory. For more, each chunk is first
// unpacked into L1.
#include "integer_tile.h"

// How many bytes ahead of its reading a stream fetches.
// For a lone row, an instruction set may name what suits its CPUs.
enum { STREAM_LEAD = 8192 };
#ifndef LONE_ROW_LEAD
#define LONE_ROW_LEAD(format) 4096
#endif

INLINE void open_chunk(panel_chunk *to, const integer_matmul *m, int64_t panel, int64_t index) {
    to->stored = find_chunk(m->weight->format, m->weight, m->panels + panel * m->weight->panel_bytes, index);
    to->has_scales = false;
}

// Unpacks all of an open chunk.
INLINE void unpack_chunk(int format, panel_chunk *restrict w) {
    ready_scales(format, w);
    const int at_once = interleaved_runs(format);
    const stored_chunk stored = w->stored;
    FOR_RUNS(at_once, stored.num_runs)
        UNROLL for (int step = 0; step < RUN_STEPS; step++)
            UNROLL for (int c = 0; c < 2; c++) {
                const run_index run = {first, nth};
                w->codes[first + nth][step][c] = unpack_codes(format, of_vector(stored, c), run, step);
            }
}

// One format's functions. Each is compiled apart, so that it gets all the registers.
typedef void tile_function(panel_chunk *w, const tile_rows *rows);
typedef struct {
    void (*round_inputs)(rounded_chunk *to, const float *x, const packed_weight *w);
    void (*read_column)(float *y, int64_t width, const packed_weight *w, const char *row, int lane);
    void (*unpack_chunk)(panel_chunk *w);
    tile_function *unpacked_tile;
    tile_function *stream_tiles[4];  // for 1 row, 2, 4 and 8
} format_functions;

#define DEFINE_STREAM(F, R)                                                 \
    FUNCTION void stream_##F##_##R(panel_chunk *w, const tile_rows *rows) { \
        if (R <= INTEGER_TILE_ROWS) integer_tile(F, R, false, w, rows);     \
    }
#define DEFINE_FORMAT(F)                                                                                 \
    FUNCTION void round_##F(rounded_chunk *to, const float *x, const packed_weight *w) {                 \
        round_inputs(F, to, x, w);                                                                       \
    }                                                                                                    \
    FUNCTION void read_##F(float *y, int64_t width, const packed_weight *w, const char *row, int lane) { \
        read_column(F, y, width, w, row, lane);                                                          \
    }                                                                                                    \
    FUNCTION void unpack_##F(panel_chunk *w) { unpack_chunk(F, w); }                                     \
    FUNCTION void tile_##F(panel_chunk *w, const tile_rows *rows) {                                      \
        integer_tile(F, INTEGER_TILE_ROWS, true, w, rows);                                               \
    }                                                                                                    \
    DEFINE_STREAM(F, 1) DEFINE_STREAM(F, 2) DEFINE_STREAM(F, 4) DEFINE_STREAM(F, 8)
#define LIST_FORMAT(F)                                            \
    [F] = {round_##F, read_##F, unpack_##F, tile_##F,             \
           {stream_##F##_1, stream_##F##_2, stream_##F##_4, stream_##F##_8}},
FOR_INTEGER_FORMATS(DEFINE_FORMAT)
static const format_functions by_format[] = {FOR_INTEGER_FORMATS(LIST_FORMAT)};

INLINE tile_rows find_rows(const integer_matmul *m, int64_t row, int64_t index, int64_t panel) {
    return (tile_rows){.x = m->x + row * m->x_stride + index * sizeof(rounded_chunk), .x_stride = m->x_stride,
                       .y = (void *)(m->y + (row * INTEGER_GROUP_PANELS + panel) * PANEL)};
}

// Takes the rows from `first` on through the weights in the order of memory. Their tiles share out the fetching.
FUNCTION void stream_rows(const integer_matmul *m, int64_t first) {
    const packed_weight *w = m->weight;
    const format_functions *f = &by_format[w->format];
    const int count = m->rows - first;
    const int num_tiles = count / INTEGER_TILE_ROWS + __builtin_popcount(count % INTEGER_TILE_ROWS);
    const int words = chunk_words(w->format, w->block);
    const int64_t lead = count == 1 ? LONE_ROW_LEAD(w->format) : STREAM_LEAD;
    panel_chunk chunk;
    chunk.ahead_step = words * WORD_BYTES / (num_tiles * count_fetches(w->format));
    for (int64_t p = 0; p < m->num_panels; p++)
        for (int64_t index = 0; index * CHUNK < w->depth; index++) {
            open_chunk(&chunk, m, p, index);
            chunk.ahead = chunk.stored.words + lead;
            for (int64_t row = first, log_rows; row < m->rows; row += 1 << log_rows) {
                log_rows = 31 - __builtin_clz(min(INTEGER_TILE_ROWS, m->rows - row));
                const tile_rows rows = find_rows(m, row, index, p);
                f->stream_tiles[log_rows](&chunk, &rows);
            }
        }
}

// Takes the first tiles through one chunk after another, so that each chunk is unpacked once and stays in L1.
FUNCTION void multiply_tiles(const integer_matmul *m, int64_t num_tiles) {
    const packed_weight *w = m->weight;
    const format_functions *f = &by_format[w->format];
    const int64_t chunk_bytes = chunk_words(w->format, w->block) * WORD_BYTES;
    const int64_t share = ceil_div(chunk_bytes, num_tiles * CACHE_LINE) * CACHE_LINE;  // that each tile fetches
    panel_chunk chunks[INTEGER_GROUP_PANELS];
    for (int64_t index = 0; index * CHUNK < w->depth; index++) {
        for (int64_t p = 0; p < m->num_panels; p++) {
            open_chunk(&chunks[p], m, p, index);
            f->unpack_chunk(&chunks[p]);
        }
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
