// The entry points: choose an instruction set, and replay recorded operations.
#include <fenv.h>
#include <stddef.h>
#include <string.h>

#include "abi.h"

// Gives the kernels of this name, or NULL if this CPU cannot run them.
const kernel_set *tl_kernels(const char *name) {
#ifdef __x86_64__
    int avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such CPU has F16C
#ifdef EMULATE_AVX512
    int avx512 = 1;
#else
    int avx512f = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                  __builtin_cpu_supports("avx512vl");
    int avx512 = avx512f && __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni");
    if (avx512f && !strcmp(name, "avx512f")) return &avx512f_kernels;
#endif
    if (avx512 && !strcmp(name, "avx512")) return &avx512_kernels;
    if (avx2 && !strcmp(name, "avx2")) return &avx2_kernels;
#endif
    return strcmp(name, "portable") ? NULL : &portable_kernels;
}

// Gives the set's kernel of this name, or NULL.
kernel *tl_find_kernel(const kernel_set *set, const char *name) {
    const named_kernel *each = set->kernels;
    while (each->name && strcmp(each->name, name)) each++;
    return each->run;
}

// Runs the operations in order. Only one thread may call this at a time.
// Widening FP8 and float16 relies on subnormal numbers, which any library can make the caller's thread flush to zero.
void tl_run(const op *ops, int64_t count) {
    fenv_t callers_modes;
    fegetenv(&callers_modes);
    fesetenv(FE_DFL_ENV);
    for (const op *o = ops; o < ops + count; o++)
        if (*o->rows) o->run(o);
    fesetenv(&callers_modes);
}

// Lets Python notice a library that was built from other sources.
int64_t tl_op_bytes(void) { return sizeof(op); }
