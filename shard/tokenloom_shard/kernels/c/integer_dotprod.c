// The integer matmul with Arm's dot products, as in Graviton 2, Ampere Altra, Apple's M1 and their successors.
#include "abi.h"

#if HAS_DOTPROD
#define INTEGER_KERNELS dotprod_integers
#ifndef __ARM_FEATURE_DOTPROD
#define TARGET __attribute__((target("arch=armv8.2-a+dotprod")))
#endif
#define SUMS_PAIRS 0
#define SIGNED_CODES 1
#define DOT_BYTES(codes, inputs, partial) vdotq_s32((int32x4_t)(partial), (int8x16_t)(codes), (int8x16_t)(inputs))
#include "portable.h"
#include "integer_matmul.h"
#endif
