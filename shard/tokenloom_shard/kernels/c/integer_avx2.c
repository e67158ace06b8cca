// The integer matmul for AVX2.
#ifdef __x86_64__
#define INTEGER_KERNELS avx2_integers
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LONE_ROW_LEAD(words) ((words) > 64 ? 512 : 1024)  // a tenth faster than STREAM_LEAD on Zen 2
#define DOT_BYTES(codes, inputs, partial) ((partial) + (shorts)_mm256_maddubs_epi16((__m256i)(codes), (__m256i)(inputs)))
#define DOT_SHORTS(a, b, c) ((c) + (ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#include "avx2.h"
#include "integer_matmul.h"
#endif
