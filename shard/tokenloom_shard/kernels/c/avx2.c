// AVX2 with FMA. 16-bit weights are widened in registers, and multiplied in float32.
#ifdef __x86_64__
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define STREAMS 2  // fastest on Zen 3
#define HAS_QUICK_SUBNORMALS __builtin_cpu_is("amd")
#include "avx2.h"
#include "kernels.h"

const kernel_set avx2_kernels = KERNELS_WITH(avx2_integers);
#if HAS_AVXVNNI
const kernel_set avxvnni_kernels = KERNELS_WITH(avxvnni_integers);
#endif
#endif
