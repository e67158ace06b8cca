// The integer matmul for AVX-VNNI without AVX-512, as on Intel's desktop and laptop CPUs since Alder Lake.
#include "abi.h"

#if HAS_AVXVNNI
#define INTEGER_KERNELS avxvnni_integers
#define TARGET __attribute__((target("avx2,fma,f16c,avxvnni")))
#define SUMS_PAIRS 0
// As IN_ORDER, but this encoding has only 16 registers, even where CFLAGS give the compiler those of AVX-512.
#define DOT_BYTES(codes, inputs, partial)                                                       \
    ({                                                                                          \
        __auto_type sum_ = partial;                                                             \
        __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum_) : "x"(codes), "x"(inputs)); \
        sum_;                                                                                   \
    })
#include "avx2.h"
#include "integer_matmul.h"
#endif
