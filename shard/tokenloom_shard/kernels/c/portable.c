// For Arm, and for x86 without AVX2.
#include "portable.h"
#include "kernels.h"

const kernel_set portable_kernels = KERNELS_WITH(portable_integers);
#if HAS_DOTPROD
const kernel_set dotprod_kernels = KERNELS_WITH(dotprod_integers);
#endif
