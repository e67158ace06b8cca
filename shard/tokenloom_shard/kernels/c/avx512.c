// AVX-512 with bf16 dot products. EMULATE_AVX512 builds the same layouts and tiles without the instructions, so that
// tests can check them on any x86 CPU.
#ifdef __x86_64__
#include <immintrin.h>

#define KERNEL_SET avx512_kernels
#define LANES 16
#define REGISTERS 32
#define HAS_BF16_PAIRS 1

#ifndef EMULATE_AVX512
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,avx512vnni")))
#define FMA _mm512_fmadd_ps
#define MAXIMUM _mm512_max_ps
#define WIDEN_F16(p) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)(p)))
#define NARROW_BF16(p, v) _mm256_storeu_si256((__m256i *)(p), (__m256i)_mm512_cvtneps_pbh(v))
#define DOT_PAIRS(a, b, c) _mm512_dpbf16_ps(c, (__m512bh)(a), (__m512bh)(b))
#define DOT_SHORTS(a, b, c) (ints) _mm512_dpwssd_epi32((__m512i)(c), (__m512i)(a), (__m512i)(b))
#endif

#include "kernels.h"
#endif
