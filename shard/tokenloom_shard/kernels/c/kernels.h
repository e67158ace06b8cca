// The kernels, written once. Each instruction set's file defines its vector width and a few macros, and includes this.
//
// One rule holds throughout: the order in which an output is summed never depends on the other rows of the batch or
// on the threads. A vector's lanes are separate outputs, and work is split between outputs, never within one.
#include "attention_teams.h"
#include "experts.h"
#include "latent.h"
#include "linear.h"
#include "recurrent.h"
#include "rows.h"
#include "sample.h"
#include "scan.h"
#include "split_norm.h"

// Each header ends with a list of its kernels.
#define KERNEL(name) {#name, name},
static const named_kernel all_kernels[] = {
    ATTENTION_KERNELS
    EXPERT_KERNELS
    LATENT_KERNELS
    MATMUL_KERNELS
    RECURRENT_KERNELS
    ROW_KERNELS
    SAMPLING_KERNELS
    SCAN_KERNELS
    SPLIT_NORM_KERNELS
    {NULL, NULL},
};

// Gives a `kernel_set` of these kernels, with one of the integer matmuls that have as many lanes.
#define KERNELS_WITH(dot_products)                                                             \
    {                                                                                          \
        .lanes = LANES, .has_bf16_pairs = HAS_BF16_PAIRS, .folds = FOLDS,                      \
        .kernels = all_kernels, .integers = &dot_products,                                     \
    }
