// AVX-512 with bf16 dot products. EMULATE_AVX512 builds the same layouts and tiles without the instructions, so that
// tests can check them on any x86 CPU.
#ifdef __x86_64__
#define LANES 16
#define REGISTERS 32
#define HAS_BF16_PAIRS 1

#ifndef EMULATE_AVX512
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")))
#include "avx512.h"
#define NARROW_BF16(p, v) _mm256_storeu_si256((__m256i *)(p), (__m256i)_mm512_cvtneps_pbh(v))
#define DOT_PAIRS(a, b, c) IN_ORDER("vdpbf16ps", a, b, c)
#endif

#include "kernels.h"

const kernel_set avx512_kernels = KERNELS_WITH(avx512vnni_integers);
#endif
