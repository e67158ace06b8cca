"""What the kernels that treat each row by itself are told."""

from typing import Literal

RowGate = Literal["identity", "sigmoid", "silu", "gelu"]  # the GELU is the approximation by tanh
