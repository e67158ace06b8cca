"""Takes the place of Triton's launcher: notes which variant of a kernel each launch needs, and counts launches."""

import contextlib
import functools
import importlib
import itertools
from dataclasses import dataclass

import torch
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import create_function_from_signature

from tests.rehearsal.rules import Fault

MOST_PROGRAMS = (2**31 - 1, 65535, 65535)  # along each axis of a grid
ONCE_A_LAYER = {"rotate_and_store", "convolve", "store_latents"}


@dataclass(frozen=True)
class Variant:
    """One binary: a kernel, with its arguments as Triton's own specialiser describes them."""

    module: str
    name: str
    specialization: tuple
    options: tuple

    @property
    def kernel(self):
        return getattr(importlib.import_module(self.module), self.name)

    @property
    def constants(self):
        arguments = zip(self.kernel.arg_names, self.specialization, strict=True)
        return {name: value for name, (kind, value) in arguments if kind == "constexpr"} | dict(self.options)

    def __str__(self):
        return f"{self.name} {self.constants}"


class Launches:
    def __init__(self):
        self.checked = set()  # the variants that the start-up check ran
        self.served = set()  # those that steps ran, made-up or real
        self.layers = set()  # each layer's launches, by name
        self.has_started = False
        self._is_checking = False
        self._names = None  # of the launches of the forward pass that is running

    def launch(self, kernel, *, grid, warmup, **arguments):
        if any(isinstance(argument, torch.Tensor) and not argument.is_meta for argument in arguments.values()):
            raise Fault(f"{kernel.__name__} mixes devices: it is given a tensor on the host")
        if any(size > most for size, most in zip(grid, MOST_PROGRAMS, strict=False)):
            raise Fault(f"{kernel.__name__} has a grid of {grid}, which no card takes")
        _, specialization, options = _specialiser(kernel)(**arguments)
        variant = Variant(kernel.__module__, kernel.__name__, tuple(specialization), tuple(sorted(options.items())))
        self.count(kernel.__name__)
        if self._is_checking:
            self.checked.add(variant)
        elif variant in self.checked:
            self.served.add(variant)
        elif self.has_started:
            raise Fault(f"A kernel variant first appears after start-up: {variant}")
        else:
            raise Fault(f"The start-up check never ran this kernel variant: {variant}")

    def count(self, name):
        if self._names is not None:
            self._names.append(name)

    @contextlib.contextmanager
    def checking(self):
        self._is_checking = True
        try:
            yield
        finally:
            self._is_checking = False

    @contextlib.contextmanager
    def forward_pass(self):
        """A layer's launches are counted from its mixer to the next layer's."""
        names = self._names = []
        try:
            yield
        finally:
            self._names = None
        starts = [index for index, name in enumerate(names) if name in ONCE_A_LAYER]
        self.layers.update(tuple(names[start:end]) for start, end in itertools.pairwise(starts))


@functools.cache
def _specialiser(kernel):
    backend = make_backend(GPUTarget("cuda", 90, 32))  # every NVIDIA target specialises alike
    return create_function_from_signature(kernel.signature, kernel.params, backend)
