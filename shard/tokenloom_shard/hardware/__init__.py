"""Devices, memory, and the ranks of a tensor-parallel group."""
