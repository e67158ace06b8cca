// For Arm, and for x86 without AVX2.
#include "portable.h"
#include "kernels.h"

const kernel_set portable_kernels = KERNELS_WITH(portable_integers);
#ifdef __aarch64__
const kernel_set dotprod_kernels = KERNELS_WITH(dotprod_integers);
#endif
