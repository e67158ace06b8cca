// The one float matmul, y = x * panels, behind linear layers, attention scores and attention values alike.
// k counts the inputs. A vector's lane is an output column and sums over k in order, so every tile shape gives the
// same bits.
#pragma once
#include "cache_codes.h"
#include "fold.h"
#include "fp8.h"

enum { TILE_ROWS = REGISTERS == 32 ? 6 : 5, TILE_PANELS = 4 };
enum { LOOP_STEPS = 4, ROLLED_STEPS = 32 };  // that a tile's loop takes at a time, if unrolled and if not

// A small batch takes folded weights in taller tiles, to save a pass over them. They slow float16 down.
enum { TALL_ROWS = HAS_BF16_PAIRS ? 8 : 6, MOST_TALL_BATCH = 18 };

// How many panels a thread reads at once, when it uses each weight once. An instruction set names what suits its CPUs.
#ifndef STREAMS
#define STREAMS 1
#endif
enum { STREAM_AHEAD = STREAMS > 1 ? 1024 : 4096 };

// A few rows of x, by some panels.
typedef struct {
    const float *x;
    float *y;
    int64_t x_stride, y_stride, rows;
    const char *const *panels;
    int64_t num_panels;
    int64_t begin, end;           // the range of k
    const int64_t *page_offsets;  // if set, k runs over cache pages, which lie at these byte offsets from each panel
    bool accumulate;              // add to y
    const char *ahead;            // where to prefetch from, in order,
    int64_t ahead_step;           // and how many bytes per panel and step of k
    int64_t ahead_distance;       // or, if set, how far past each weight that it reads to prefetch
    bool is_streamed;             // each weight is used once, so memory sets the pace
    int64_t block;                // of FP8
    vec *unfolded;                // if set, receives folded panels
} matmul;

INLINE void fetch_near(const char *at, int64_t bytes) {
    UNROLL for (int64_t i = 0; i < bytes; i += CACHE_LINE) __builtin_prefetch(at + i);
}

// Where unpacking fills the CPU's window of instructions, its own fetching does not run far enough ahead.
INLINE void fetch_stream(const char *at, int64_t bytes) { fetch_near(at + STREAM_AHEAD, bytes); }

// The most panels in a tile of so many rows, which leave a few registers beside the sums.
#if REGISTERS == 32
#define PANELS_BESIDE(rows) ((rows) <= 3 ? 4 : (rows) <= TILE_ROWS ? 2 : 1)
#else
#define PANELS_BESIDE(rows) ((rows) == 1 ? 4 : (rows) == 2 ? 2 : 1)
#endif

// Gives the first or the second half of the step of a panel that lies at `at`, as a tile multiplies by it.
INLINE vec load_weights(int format, const char *at, int half) {
    if (format == BF16) return half ? high_bf16(load(at)) : low_bf16(load(at));
    if (format == F16) return (vec)WIDEN_F16(at + half * 2 * LANES);
    if (is_cache_codes(format)) return widen_cache_codes(format, at, half);
    return load(at + half * sizeof(vec));
}

// Adds step k to the sums of R rows by P panels. Each panel's weights for that step are `offset` bytes into it.
INLINE void tile_step(int format, int R, int P, vec sums[][2 * TILE_PANELS], const float *const *x, int64_t k,
                      const char *const *panels, int64_t offset) {
    const int held = P == 2 && REGISTERS == 32 ? 4 : 2;  // vectors of weights, which one row after another uses
    UNROLL for (int first = 0; first < 2 * P; first += held) {
        vec w[4];
        UNROLL for (int c = 0; c < held; c++) w[c] = load_weights(format, panels[(first + c) / 2] + offset, c % 2);
        UNROLL for (int r = 0; r < R; r++) {
            vec input = splat(x[r][k]);
            vec *sum = sums[r] + first;
            UNROLL for (int c = 0; c < held; c++)
                if (format == BF16_PAIRS) sum[c] = DOT_PAIRS(input, w[c], sum[c]);
                else sum[c] = TILE_FMA(input, w[c], sum[c]);
        }
    }
}

// R rows by P panels, held in registers. All three leading arguments are constants once inlined.
INLINE void tile(int format, int R, int P, const matmul *t) {
    const int64_t bytes = step_bytes(format);
    // In an unrolled loop GCC copies the sums from register to register, which slows a tile that has few to spare.
    const bool is_unrolled = REGISTERS == 32 || R < 4;
    const int loop_steps = is_unrolled ? LOOP_STEPS : ROLLED_STEPS;
    const int64_t ahead_step = loop_steps * P * t->ahead_step;
    const float *x[TALL_ROWS];
    UNROLL for (int r = 0; r < R; r++) x[r] = OPAQUE(t->x + r * t->x_stride);
    const bool is_streamed = STREAMS > 1 && t->is_streamed;  // the CPU fetches a lone stream best by itself
    const int64_t distance = is_streamed ? STREAM_AHEAD : t->ahead_distance;
    const char *ahead = t->ahead, *goal = ahead;
    const char *panels[TILE_PANELS];
    vec sums[TALL_ROWS][2 * TILE_PANELS];
    UNROLL for (int p = 0; p < P; p++) panels[p] = t->panels[p];
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < 2 * P; c++)
            sums[r][c] = t->accumulate ? load(t->y + r * t->y_stride + c * LANES) : splat(0);

    for (int64_t k = t->begin, end; k < t->end; k = end) {
        const int64_t page_steps = steps(format, PAGE_SIZE_TOKENS);
        const int64_t page = k / page_steps;
        int64_t offset = t->page_offsets ? t->page_offsets[page] + k % page_steps * bytes : k * bytes;
        end = t->page_offsets ? min(t->end, (page + 1) * page_steps) : t->end;
        for (; k <= end - loop_steps; k += loop_steps, offset += loop_steps * bytes) {
            k = OPAQUE(k);
            offset = OPAQUE(offset);
            if (!distance) {
                for (goal += ahead_step; ahead < goal; ahead += CACHE_LINE) fetch(ahead);
            } else if (is_unrolled) {
                UNROLL for (int p = 0; p < P; p++) fetch_near(panels[p] + offset + distance, LOOP_STEPS * bytes);
            }
            if (is_unrolled) {
                UNROLL for (int i = 0; i < LOOP_STEPS; i++)
                    tile_step(format, R, P, sums, x, k + i, panels, offset + i * bytes);
            } else {
                _Pragma("GCC unroll 1") for (int64_t i = k, at = offset; i < k + ROLLED_STEPS; i++, at += bytes) {
                    fetch_stream(panels[0] + at, bytes);  // of its one panel
                    tile_step(format, R, P, sums, x, i, panels, at);
                }
            }
        }
        for (; k < end; k++, offset += bytes) tile_step(format, R, P, sums, x, k, panels, offset);
    }

    float *y = t->y;
    const int64_t y_stride = t->y_stride;
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < 2 * P; c++) store(y + r * y_stride + c * LANES, sums[r][c]);
}

// Prefetches for the words at `offset` in each of P panels. Returns where `ahead` then is.
INLINE const char *fetch_words(int P, int64_t count, const matmul *t, int64_t offset, const char *ahead) {
    const int64_t bytes = step_bytes(F32);
    if (t->is_streamed) {
        UNROLL for (int p = 0; p < P; p++) fetch_stream(t->panels[p] + offset, count * bytes);
    } else {
        const char *goal = t->ahead + (offset / bytes + count) * P * t->ahead_step;
        for (; ahead < goal; ahead += CACHE_LINE) fetch(ahead);
    }
    return ahead;
}

// Stores a panel's columns from two vectors, which hold either its halves or its even and its odd columns.
INLINE void store_panel(float *y, vec first, vec second, bool alternates) {
    for (int i = 0; i < LANES; i++) {
        y[alternates ? 2 * i : i] = first[i];
        y[alternates ? 2 * i + 1 : LANES + i] = second[i];
    }
}

// The same for FP8, by way of BF16 or F16: each block is summed in float32, and the blocks are added in order.
INLINE void fp8_tile(int format, int R, int P, const matmul *given) {
    const matmul t = *given;
    const int64_t bytes = step_bytes(FP8);
    const char *ahead = t.ahead;
    const float *x[TALL_ROWS];
    vec totals[TILE_ROWS][2 * TILE_PANELS];
    UNROLL for (int r = 0; r < R; r++) {
        x[r] = OPAQUE(t.x + r * t.x_stride);
        UNROLL for (int c = 0; c < 2 * P; c++) totals[r][c] = splat(0);
    }

    for (int64_t head = 0, offset, k = 0; head < t.end * bytes; head = offset) {
        offset = head + bytes;
        ahead = fetch_words(P, 1, &t, head, ahead);
        vec sums[TILE_PANELS][TALL_ROWS][2 * TILE_PANELS];
        UNROLL for (int p = 0; p < P; p++)
            UNROLL for (int r = 0; r < R; r++) sums[p][r][0] = sums[p][r][1] = splat(0);
        for (const int64_t end = k + t.block; k < end; k += 4, offset += bytes) {
            ahead = fetch_words(P, 1, &t, offset, ahead);
            UNROLL for (int half = 0; half < 2; half++)
                UNROLL for (int p = 0; p < P; p++)
                    UNROLL for (int byte = 0; byte < 2; byte++) {
                        const shorts w = widen_fp8(format, load(t.panels[p] + offset + half * sizeof(vec)), byte);
                        const char *step = (const char *)&w;
                        tile_step(format, R, 1, sums[p], x, k + 2 * half + byte, &step, 0);
                    }
        }
        UNROLL for (int c = 0; c < 2 * P; c++) {
            const vec scales = fp8_scales(format, t.panels[c / 2] + head, c % 2);
            UNROLL for (int r = 0; r < R; r++) totals[r][c] = FMA(sums[c / 2][r][c % 2], scales, totals[r][c]);
        }
    }
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int p = 0; p < P; p++) {
            const vec first = totals[r][2 * p] * FP8_SUM_UNIT, second = totals[r][2 * p + 1] * FP8_SUM_UNIT;
            store_panel(t.y + r * t.y_stride + p * PANEL, first, second, format == BF16);
        }
}

// The same bits as `tile` gives on panels once they are unfolded, over the whole of k.
INLINE void folded_tile(int R, int P, const matmul *t) {
    const int64_t num_groups = count_groups(t->end);
    const int64_t ahead_step = GROUP_STEPS * t->ahead_step;
    const char *from[TILE_PANELS];
    const char *ahead = t->ahead, *goal = ahead;
    const uint16_t *headers[TILE_PANELS];
    const float *x[TALL_ROWS];
    UNROLL for (int r = 0; r < R; r++) x[r] = OPAQUE(t->x + r * t->x_stride);
    vec sums[TILE_PANELS][TALL_ROWS][2 * TILE_PANELS];
    vec *unfolded = P == 1 ? t->unfolded : NULL;
    UNROLL for (int p = 0; p < P; p++) {
        headers[p] = (const uint16_t *)t->panels[p];
        from[p] = t->panels[p] + header_bytes(num_groups);
        UNROLL for (int r = 0; r < R; r++) sums[p][r][0] = sums[p][r][1] = splat(0);
    }
    for (int64_t g = 0; g < num_groups; g++)
        UNROLL for (int p = 0; p < P; p++) {
            vec w[4];
            const char *group = (const char *)w;
            if (unfolded)
                for (goal += ahead_step; ahead < goal; ahead += CACHE_LINE) fetch(ahead);
            fetch_stream(from[p], 3 * sizeof(vec));
            from[p] = unfold_group(w, from[p], headers[p][g]);
            if (unfolded)
                UNROLL for (int i = 0; i < 4; i++) unfolded[4 * g + i] = w[i];
            UNROLL for (int k = 0; k < GROUP_STEPS; k++)
                tile_step(PLAIN_BF16, R, 1, sums[p], x, g * GROUP_STEPS + k, &group, k * step_bytes(PLAIN_BF16));
        }
    UNROLL for (int r = 0; r < R; r++)
        UNROLL for (int c = 0; c < 2 * P; c++) store(t->y + r * t->y_stride + c * LANES, sums[c / 2][r][c % 2]);
}

INLINE void any_tile(int format, int R, int P, const matmul *t) {
    if (format == FOLDED) folded_tile(R, P, t);
    else if (format == FP8 && HAS_QUICK_SUBNORMALS) fp8_tile(BF16, R, P, t);
    else if (format == FP8) fp8_tile(F16, R, P, t);
    else tile(format, R, P, t);
}

// Each shape is a function of its own, so that each gets all the registers. It has one, two or four panels.
#if REGISTERS == 32
#define FOR_ROWS(DO, F) DO(F, 1) DO(F, 2) DO(F, 3) DO(F, 4) DO(F, 5) DO(F, 6)
#else
#define FOR_ROWS(DO, F) DO(F, 1) DO(F, 2) DO(F, 3) DO(F, 4) DO(F, 5)
#endif
#if HAS_BF16_PAIRS
#define FOR_TALL(DO) DO(PLAIN_BF16, 7) DO(PLAIN_BF16, 8) DO(FOLDED, 7) DO(FOLDED, 8)
#elif REGISTERS < 32
#define FOR_TALL(DO) DO(PLAIN_BF16, 6) DO(FOLDED, 6)
#else
#define FOR_TALL(DO)
#endif
#define FOR_FLOATS(DO) FOR_ROWS(DO, F32) FOR_ROWS(DO, PLAIN_BF16) FOR_ROWS(DO, FOLDED) FOR_ROWS(DO, F16)
#define FOR_BYTES(DO) FOR_ROWS(DO, FP8) FOR_ROWS(DO, CACHE_INT8) FOR_ROWS(DO, CACHE_FP8)
#define FOR_SHAPES(DO) FOR_FLOATS(DO) FOR_TALL(DO) FOR_BYTES(DO)
#define DEFINE_TILE(F, R, P) FUNCTION void tile_##F##_##R##_by_##P(const matmul *t) { any_tile(F, R, P, t); }
#define DEFINE_TILES(F, R) DEFINE_TILE(F, R, 1) DEFINE_TILE(F, R, 2) DEFINE_TILE(F, R, 4)
#define TILE_IF_IT_FITS(F, R, P) P <= PANELS_BESIDE(R) ? tile_##F##_##R##_by_##P : NULL
#define LIST_TILES(F, R) [F][R] = {TILE_IF_IT_FITS(F, R, 1), TILE_IF_IT_FITS(F, R, 2), TILE_IF_IT_FITS(F, R, 4)},
FOR_SHAPES(DEFINE_TILES)
// By format, by rows, and by half the number of panels.
static void (*const tiles[][TALL_ROWS + 1][3])(const matmul *) = {FOR_SHAPES(LIST_TILES)};

// Runs a matmul of at most TILE_ROWS rows, or TALL_ROWS of bfloat16.
INLINE void multiply(int format, matmul t) {
    int64_t width = t.unfolded ? 1 : min(PANELS_BESIDE(t.rows), t.is_streamed ? STREAMS : TILE_PANELS);
    for (int64_t left = t.num_panels; left; left -= width) {
        while (width > left) width /= 2;
        tiles[format][t.rows][width / 2](&t);
        t.ahead += width * (t.end - t.begin) * t.ahead_step;
        if (t.unfolded) t.unfolded += 4 * count_groups(t.end);
        t.panels += width;
        t.y += width * PANEL;
    }
}
