// AVX2 with FMA. 16-bit weights are widened in registers, and all arithmetic is float32.
#ifdef __x86_64__
#include <immintrin.h>

#define KERNEL_SET avx2_kernels
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define REGISTERS 16
#define STREAMS 2  // fastest on Zen 3
#define FMA _mm256_fmadd_ps
#define TILE_FMA(a, b, c) IN_ORDER("vfmadd231ps", a, b, c)
#define MAXIMUM _mm256_max_ps
#define REACHES(v, least) _mm256_movemask_ps((__m256)((v) >= (least)))
#define WIDEN_F16(p) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)(p)))
#define BYTES_TO_INTS(p) _mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)(p)))
#define BYTES_TO_SHORTS(p) _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)(p)))
#define DOT_SHORTS(a, b, c) ((c) + (ints)_mm256_madd_epi16((__m256i)(a), (__m256i)(b)))
#define PINNED(v) ({ __auto_type held_ = v; __asm__ volatile("" : "+x"(held_)); held_; })
#define HAS_QUICK_SUBNORMALS __builtin_cpu_is("amd")
#define LOOK_UP(table, indices) _mm256_shuffle_epi8((__m256i)(table), (__m256i)(indices))
#define LOW_BYTES(v) _mm256_maddubs_epi16(_mm256_set1_epi16(1), (__m256i)(v))

#include "kernels.h"
#endif
