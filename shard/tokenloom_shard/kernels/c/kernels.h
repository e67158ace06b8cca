// The kernels, written once. Each instruction set's file defines its vector width and a few macros, and includes this.
//
// One rule holds throughout: the order in which an output is summed never depends on the other rows of the batch or
// on the threads. Lanes are separate outputs, and work is split between outputs, never within one.
#include "attention.h"
#include "experts.h"
#include "linear.h"
#include "rows.h"
#include "sample.h"

const kernel_set KERNEL_SET = {
    LANES, HAS_BF16_PAIRS, embed, take_rows, norm, layer_norm, linear, silu_gated, gelu_gated, gelu, experts,
    rotate_and_store, attend, logsumexp, draw, FOLDS ? fold : NULL,
};
