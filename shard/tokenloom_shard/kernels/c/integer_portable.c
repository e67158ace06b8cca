// The integer matmul without any dot product: NEON before Armv8.2, and SSE2.
#define INTEGER_KERNELS portable_integers
#include "portable.h"
#include "integer_matmul.h"
