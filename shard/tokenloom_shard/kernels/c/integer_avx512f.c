// The integer matmul for AVX-512 without VNNI, as on Skylake.
#ifdef __x86_64__
#define INTEGER_KERNELS avx512f_integers
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#define LANES 16
#define REGISTERS 32
#define DOT_BYTES(codes, inputs, partial) \
    ((partial) + (shorts)_mm512_maddubs_epi16((__m512i)(codes), (__m512i)(inputs)))
#define DOT_SHORTS(a, b, c) ((c) + (ints)_mm512_madd_epi16((__m512i)(a), (__m512i)(b)))
#include "avx512.h"
#include "integer_matmul.h"
#endif
