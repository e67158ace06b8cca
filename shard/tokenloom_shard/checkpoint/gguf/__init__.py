"""Reads the tensors of GGUF files, from the folder that the launcher has made of their header.

`source.py` is the `TensorSource`. `architectures` says how each tensor that a network asks for is made from the stored
ones, in the terms of `views.py`. `stored.py` reads a stored tensor, and `conversions.py` turns the types that the
kernels lack into ones that they have.
"""
