// What Python hands to C. `cpu/abi.py` mirrors these types field by field.
#pragma once
#include <stdint.h>

#if defined(__x86_64__) && __has_include(<avxvnniintrin.h>)  // GCC has it from version 11, and Clang from 12
#define HAS_AVXVNNI 1
#else
#define HAS_AVXVNNI 0
#endif

// Before version 16, Clang has Arm's dot products only if its flags ask for them.
#if defined(__aarch64__) && (defined(__ARM_FEATURE_DOTPROD) || !defined(__clang__) || __clang_major__ >= 16)
#define HAS_DOTPROD 1
#else
#define HAS_DOTPROD 0
#endif

enum { PAGE_SIZE_TOKENS = 32, CACHE_LINE = 64 };

// How weights and cached keys and values are stored. Activations are always float32.
// BF16_PAIRS interleaves two steps of k for a dot-product instruction, whose other operand is rounded to bf16.
// The next two are for the cache only: see `cache_codes.h`.
// The rest are for weights only: see `fold.h`, `fp8.h` and `integer_formats.h`.
enum format {
    F32, BF16, F16, BF16_PAIRS, CACHE_INT8, CACHE_FP8, FOLDED, FP8,
    INT4, INT8, MXFP4, NVFP4, Q4_0, Q5_0, Q8_0, IQ4_NL, IQ4_XS, Q4_K, Q5_K, Q6_K,
};

// The integer matmul takes its inputs in runs, and those in chunks. It takes a few panels at a time.
enum { RUN = 32, CHUNK = 256, ROUNDED_CHUNK_BYTES = 448, INTEGER_GROUP_PANELS = 2 };

typedef struct integer_kernels integer_kernels;

typedef struct {
    float *data;
    int64_t width, stride;
} matrix;

// A weight of `columns` outputs by `depth` inputs, as [panel][k][column in panel]. See `packed_index`.
typedef struct {
    const char *data;
    const float *bias;     // or NULL
    const int32_t *order;  // this and `block` are as in `Coding`
    int64_t format, columns, depth, block, panel_bytes;
    const integer_kernels *integers;  // which multiply by it, or NULL unless its format is theirs
} packed_weight;

// Some rows of x, as `round` wrote them, by some neighbouring panels of a weight.
typedef struct {
    const packed_weight *weight;
    const char *x, *panels;
    float *y;          // each row has room for INTEGER_GROUP_PANELS
    int64_t x_stride;  // in bytes
    int64_t rows, num_panels;
} integer_matmul;

// The integer matmul of one instruction set. It is compiled apart, since CPUs with the same float instructions differ
// in their dot products. Each function runs on its caller's thread.
struct integer_kernels {
    void (*round)(void *to, const float *x, const packed_weight *w);  // one row
    void (*multiply)(const integer_matmul *m);
    void (*read)(float *y, int64_t width, const packed_weight *w, int64_t column);
};

// Where one adapter's A and B start in the pool, in elements, and LoRA's rank.
typedef struct {
    int64_t down, up, rank;
} lora_factors;

// What adapters add to a linear layer. See `LowRank` in `operands/weights.py`.
typedef struct {
    const char *pool;
    const lora_factors *table;     // by slot
    const int32_t *slots, *count;  // NULL if there can be none
    int64_t format;
    matrix narrow, pairs;  // scratch, for x * A and for x in BF16_PAIRS
} packed_adapters;

// One row of the settings that `Kernels.draw` takes.
typedef struct {
    double temperature, top_k, top_p, min_p, uniform;
} draw_settings;

typedef struct op op;
typedef void kernel(const op *);

// One recorded operation. Each kernel says which fields it reads, and reads at most one of each union.
struct op {
    kernel *run;
    const int32_t *rows;  // read at each replay, so one recording serves every batch size
    matrix x, y, z;
    packed_weight weight;
    packed_adapters adapters;
    union {
        const void *arguments;  // a struct that the kernel's own header defines
        const int32_t *indices;
        const float *gains;
        const draw_settings *settings;
    };
    void *scratch;
    union {
        double first_id, epsilon;
    };
    double scale;
};

typedef struct {
    const char *name;
    kernel *run;
} named_kernel;

// The kernels of one instruction set.
typedef struct {
    int64_t lanes;  // floats in a vector; a panel has twice as many columns
    int64_t has_bf16_pairs;
    int64_t folds;                // whether its `fold` may be used
    const named_kernel *kernels;  // up to one without a name
    const integer_kernels *integers;
} kernel_set;

// Calls task(context, i) for each i in [0, count), spread over the threads, and returns when all have ended.
typedef void task(const void *context, int64_t i);
void parallel_for(task *run, const void *context, int64_t count);
int64_t count_threads(void);

extern const kernel_set portable_kernels, dotprod_kernels, avx2_kernels, avxvnni_kernels, avx512f_kernels,
    avx512vnni_kernels, avx512_kernels;
extern const integer_kernels portable_integers, dotprod_integers, avx2_integers, avxvnni_integers, avx512f_integers,
    avx512vnni_integers;
