// AVX-512 without bf16, as on Xeons from Skylake to Ice Lake. As with AVX2, all arithmetic is float32.
#if defined(__x86_64__) && !defined(EMULATE_AVX512)
#include <immintrin.h>

#define KERNEL_SET avx512f_kernels
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#define LANES 16
#define REGISTERS 32
#define FMA _mm512_fmadd_ps
#define TILE_FMA(a, b, c) IN_ORDER("vfmadd231ps", a, b, c)
#define MAXIMUM _mm512_max_ps
#define WIDEN_F16(p) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p)))
#define DOT_SHORTS(a, b, c) ((c) + (ints)_mm512_madd_epi16((__m512i)(a), (__m512i)(b)))

#include "kernels.h"
#endif
