"""Runs the C kernels as built for 64-bit Arm, under qemu-user, for a Python that runs on something else."""
