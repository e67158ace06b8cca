"""Makes Triton's interpreter sum in one order, as a card does."""

import numpy as np


def order_dot_products():
    """The interpreter's `tl.dot` calls BLAS, whose AVX2 code rounds a row by its place. `einsum` keeps one order."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(self, a, b, total, *precision):
        product = np.einsum("...mk,...kn->...mn", a.data, b.data, dtype=total.data.dtype)
        return TensorHandle(product + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = dot
