"""Makes Triton's interpreter sum in one order, as a card does, and spares it work that has no effect."""

import functools
import os
from dataclasses import replace
from pathlib import Path


@functools.cache
def prepare_interpreter():
    order_dot_products()
    mend_loop_bounds()
    skip_unused_overflow_checks()
    patch_the_language_once_a_launch()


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


def skip_unused_overflow_checks():
    """The interpreter repeats each integer operation in 64 bits for an assertion that only its debug mode makes."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def patch_the_language_once_a_launch():
    """The interpreter patches `triton.language` at each call of a device function. Once for each module is enough."""
    from triton.runtime import interpreter

    patch, launch = interpreter._patch_lang, interpreter.InterpretedFunction.run
    patched_modules = set()

    def patch_if_new(function):
        module = function.__globals__["__name__"]
        if module in patched_modules:
            return None
        patched_modules.add(module)
        return patch(function)

    def launch_afresh(*args, **kwargs):
        patched_modules.clear()  # the last launch undid its patches
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.InterpretedFunction.run = patch_if_new, launch_afresh


def interpreter_variables():
    """Give the environment variables under which a new process, and each that it starts, prepares the interpreter."""
    here = Path(__file__).parent
    folders = [os.environ.get("PYTHONPATH"), str(here / "site"), str(here.parents[2])]
    return {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(filter(None, folders))}
