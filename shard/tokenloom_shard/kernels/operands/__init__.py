"""What the kernels' operations take beside tensors, with a module for each kind of operation."""
