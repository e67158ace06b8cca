// The integer matmul for AVX-512 with VNNI, as on Xeons since Cascade Lake and on Zen 4.
// For EMULATE_AVX512, see avx512.c.
#ifdef __x86_64__
#define INTEGER_KERNELS avx512vnni_integers
#define LANES 16
#define REGISTERS 32
#define SUMS_PAIRS 0

#ifndef EMULATE_AVX512
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))
#define DOT_BYTES(codes, inputs, partial) IN_ORDER("vpdpbusd", codes, inputs, partial)
#include "avx512.h"
#endif

#include "integer_matmul.h"
#endif
