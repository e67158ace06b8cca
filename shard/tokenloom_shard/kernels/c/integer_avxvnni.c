// The integer matmul for AVX-VNNI without AVX-512, as on Intel's desktop and laptop CPUs since Alder Lake.
#include "abi.h"

#if HAS_AVXVNNI
#define INTEGER_KERNELS avxvnni_integers
#define TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))
#define SUMS_PAIRS 0
#define DOT_BYTES(codes, inputs, partial) IN_ORDER("%{vex%} vpdpbusd", codes, inputs, partial)
#define DOT_SHORTS(a, b, c) _mm256_dpwssd_avx_epi32((__m256i)(c), (__m256i)(a), (__m256i)(b))
#include "avx2.h"
#include "integer_matmul.h"
#endif
