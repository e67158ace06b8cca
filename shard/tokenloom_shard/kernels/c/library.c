// The entry points: choose an instruction set, and replay recorded operations.
#include <fenv.h>
#include <stdbool.h>
#include <stddef.h>
#include <string.h>

#include "abi.h"

#ifdef __x86_64__
#include <cpuid.h>

// Compilers learnt to ask for this long after they could emit it.
static inline bool has_avxvnni(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && eax & 1 << 4;
}
#elif HAS_DOTPROD && defined(__ARM_FEATURE_DOTPROD)
static bool has_dotprod(void) { return true; }
#elif HAS_DOTPROD
#include <sys/auxv.h>

static bool has_dotprod(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#endif

// Gives the kernels of this name, or NULL if this CPU cannot run them.
const kernel_set *tl_kernels(const char *name) {
#if defined(EMULATE_AVX512)
    return strcmp(name, "avx512") ? NULL : &avx512_kernels;
#else
#if defined(__x86_64__)
    const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");  // every such CPU has F16C
    const bool avx512f = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                         __builtin_cpu_supports("avx512vl");
    const bool avx512vnni = avx512f && __builtin_cpu_supports("avx512vnni");
    if (!strcmp(name, "avx512") && avx512vnni && __builtin_cpu_supports("avx512bf16")) return &avx512_kernels;
    if (!strcmp(name, "avx512vnni") && avx512vnni) return &avx512vnni_kernels;
    if (!strcmp(name, "avx512f") && avx512f) return &avx512f_kernels;
#if HAS_AVXVNNI
    if (!strcmp(name, "avxvnni") && avx2 && has_avxvnni()) return &avxvnni_kernels;
#endif
    if (!strcmp(name, "avx2") && avx2) return &avx2_kernels;
#elif HAS_DOTPROD
    if (!strcmp(name, "dotprod") && has_dotprod()) return &dotprod_kernels;
#endif
    return strcmp(name, "portable") ? NULL : &portable_kernels;
#endif
}

// Gives the set's kernel of this name, or NULL.
kernel *tl_find_kernel(const kernel_set *set, const char *name) {
    const named_kernel *each = set->kernels;
    while (each->name && strcmp(each->name, name)) each++;
    return each->run;
}

// Runs the operations in order. Only one thread may call this at a time, unless it is for `fold`.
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
