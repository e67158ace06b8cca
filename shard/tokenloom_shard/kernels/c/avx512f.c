// AVX-512 without bf16, as on Xeons from Skylake to Ice Lake. As with AVX2, all arithmetic is float32.
#if defined(__x86_64__) && !defined(EMULATE_AVX512)
#include <immintrin.h>

#define KERNEL_SET avx512f_kernels
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#define LANES 16
#define REGISTERS 32
#define STREAMS 4  // this and the next are the fastest on Ice Lake
#define BLOCK_BYTES (512 << 10)
#include "avx512.h"
#define DOT_SHORTS(a, b, c) ((c) + (ints)_mm512_madd_epi16((__m512i)(a), (__m512i)(b)))

#include "kernels.h"
#endif
