"""GPU kernels. Tensors are contiguous, and an argument in capitals is a constant of the compiled kernel."""
