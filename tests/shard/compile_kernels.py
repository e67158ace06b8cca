"""Compiles the launches of a model's steps for a card that need not be here. Prints a line of JSON for each.

usage: python -m tests.shard.compile_kernels DTYPE CAPABILITY SHARED_BYTES all|first
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from tokenloom_shard.device import Device
from tokenloom_shard.kernels import check
from tokenloom_shard.kernels.gpu import TritonKernels
from tokenloom_shard.kernels.reference import Attention


class Compiler(TritonKernels):
    def __init__(self, dtype, capability, shared_bytes, variants):
        super().__init__(dtype, Device())
        self.shared_bytes = shared_bytes
        self._target = GPUTarget("cuda", capability, 32)
        self._variants, self._seen = variants, set()

    def launch(self, kernel, grid, *arguments, **options):
        """Specialises the arguments as a real launch would."""
        if kernel.__name__ == "route":
            arguments[1].zero_()  # its results are used as indices
        if self._variants == "first" and kernel.__name__ in self._seen:
            return
        backend, options = make_backend(self._target), options | {"enable_fp_fusion": False}
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        parsed, *source = kernel._pack_args(backend, options, *bind(*arguments, **options))
        compiled = triton.compile(ASTSource(kernel, *source), self._target, parsed.__dict__)
        if compiled.hash not in self._seen:
            self._seen |= {compiled.hash, kernel.__name__}
            report = {"name": kernel.__name__, "shared": compiled.metadata.shared, "cubin": len(compiled.asm["cubin"])}
            ptx = compiled.asm["ptx"]
            print(
                json.dumps(
                    report
                    | {"has_mma": "mma" in ptx, "is_pipelined": bool(re.search(r"cp.async.wait_group\s+[1-9]", ptx))}
                    | options
                )
            )


def main(dtype, capability, shared_bytes, variants):
    kernels = Compiler(getattr(torch, dtype), int(capability), int(shared_bytes), variants)
    shapes = [(32, 8, 128, 0), (9, 3, 64, 100), (8, 1, 256, 0)]
    llama, small, wide = (Attention(*shape, 1.0, w, torch.zeros(check.CONTEXT, shape[2])) for *shape, w in shapes)
    small = replace(small, rotary=torch.zeros(check.CONTEXT, 48), axes=torch.zeros(24, dtype=torch.int32))
    gemma = replace(wide, cap=50, head_norm=torch.ones(2, 256))
    encoder = Attention(12, 12, 64, 1.0, 0, torch.zeros(check.CONTEXT, 0), torch.zeros(12, 2 * check.CONTEXT))
    models = [
        ([llama, small], ["adapters", "int4", "int8"]),
        ([gemma], ["post norm", "experts"]),
        ([encoder], ["encoder"]),
    ]
    kernels.logits(x := torch.zeros(1, 64, dtype=kernels.dtype), weight := kernels.pack_gated(torch.zeros(64, 64)), 30)
    kernels.gated(x, weight, gate="gelu")
    for attentions, extras in models:
        for name, case in check.cases(kernels, attentions, extras):
            case(kernels) if name != "draw" else kernels.draw(torch.zeros(1, 64), torch.zeros(1, 5).double())


if __name__ == "__main__":
    main(*sys.argv[1:])
