// The integer matmul for AVX2.
#ifdef __x86_64__
#define INTEGER_KERNELS avx2_integers
#define TARGET __attribute__((target("avx2,fma,f16c")))
// A tenth faster than STREAM_LEAD on Zen 2, for the formats that are quick to unpack.
#define LONE_ROW_LEAD(format) ((format) == Q8_0 || (format) == INT8 ? 768 : (format) == Q5_K ? STREAM_LEAD : 1280)
#define DOT_BYTES(codes, inputs, partial) \
    ((partial) + (shorts)_mm256_maddubs_epi16((__m256i)(codes), (__m256i)(inputs)))
#define DOT_SHORTS(a, b, c) ((c) + (ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#include "avx2.h"
#include "integer_matmul.h"
#endif
