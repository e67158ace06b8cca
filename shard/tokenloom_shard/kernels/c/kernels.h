// The kernels, written once. Each instruction set's file defines its vector width and a few macros, and includes this.
//
// One rule holds throughout: the order in which an output is summed never depends on the other rows of the batch or
// on the threads. A vector's lanes are separate outputs, and work is split between outputs, never
// within one.
#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "rows.h"
#include "sample.h"

const kernel_set KERNEL_SET = {
    .lanes = LANES,
    .has_bf16_pairs = HAS_BF16_PAIRS,
    .embed = embed,
    .take_rows = take_rows,
    .norm = norm,
    .layer_norm = layer_norm,
    .linear = linear,
    .silu_gated = silu_gated,
    .gelu_gated = gelu_gated,
    .gelu = gelu,
    .experts = experts,
    .rotate_and_store = rotate_and_store,
    .attend = attend,
    .logsumexp = logsumexp,
    .draw = draw,
    .fold = FOLDS ? fold : NULL,
};
