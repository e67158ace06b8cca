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
// Given intrinsics, GCC reorders a tile's products until its sums no longer fit into the registers.
#define DOT(name, a, b, c) ({ __auto_type s = c; __asm__ volatile(name " %2, %1, %0" : "+v"(s) : "v"(a), "v"(b)); s; })
#define DOT_PAIRS(a, b, c) (__m512) DOT("vdpbf16ps", a, b, c)
#define DOT_SHORTS(a, b, c) DOT("vpdpwssd", a, b, c)
#endif

#include "kernels.h"
#endif
