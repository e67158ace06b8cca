"""Makes Triton's interpreter sum in one order, as a card does."""

import os
from pathlib import Path


def order_dot_products():
    """The interpreter's `tl.dot` calls BLAS, whose AVX2 code rounds a row by its place. `einsum` keeps one order."""
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(self, a, b, total, *precision):
        product = np.einsum("...mk,...kn->...mn", a.data, b.data, dtype=total.data.dtype)
        return TensorHandle(product + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = dot


def mend_loop_bounds():
    """Triton 3.6's interpreter turns a loop's bound into an int in a way that recent NumPy refuses. 3.7 is mended."""
    import triton
    from triton.runtime import interpreter

    if not triton.__version__.startswith("3.6."):
        return
    patch_tensor = interpreter._patch_lang_tensor

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor_and_index


def interpreter_variables():
    """Give the environment variables under which a new process, and each one that it starts, calls both of those."""
    here = Path(__file__).parent
    folders = [os.environ.get("PYTHONPATH"), str(here / "site"), str(here.parents[2])]
    return {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(filter(None, folders))}
