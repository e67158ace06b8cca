// The short convolution, the delta rule and its gated norm.
#pragma once
#include "convolution.h"
#include "delta_rule.h"
#include "gated_norm.h"

#define RECURRENT_KERNELS KERNEL(keep_inputs) KERNEL(convolve) KERNEL(delta_rule) KERNEL(gated_norm)
