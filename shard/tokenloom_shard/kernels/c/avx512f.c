// AVX-512 without bf16, as on Xeons from Skylake to Ice Lake. As with AVX2, 16-bit weights are multiplied in
// float32.
#ifdef __x86_64__
#define TARGET __attribute__((target("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")))
#define LANES 16
#define REGISTERS 32
#define STREAMS 4  // this and the next are the fastest on Ice Lake
#define BLOCK_BYTES (512 << 10)
#include "avx512.h"
#include "kernels.h"

const kernel_set avx512f_kernels = KERNELS_WITH(avx512f_integers);
const kernel_set avx512vnni_kernels = KERNELS_WITH(avx512vnni_integers);
#endif
