"""Picks the kernels for this machine."""

import logging

import torch

from tokenloom_proto.errors import StartupError
from tokenloom_shard.kernels.c_abi import built_library
from tokenloom_shard.kernels.cpu import CpuKernels
from tokenloom_shard.kernels.reference import Kernels

log = logging.getLogger(__name__)


def available_kernels() -> list[str]:
    """Fastest first."""
    library = built_library()
    return [
        *(name for name in ("avx512", "avx2", "portable") if library and library.tl_kernels(name.encode())),
        "torch",
    ]


def choose_kernels(name: str, dtype: torch.dtype) -> Kernels:
    available, library = available_kernels(), built_library()
    if name == "auto":
        name = available[0]
        if not library:
            log.warning(
                "The C kernels were not built, so the model runs on plain torch: several times slower, and with "
                "results that can vary with the batch. Install a C compiler, then install tokenloom again."
            )
    if name not in available:
        raise StartupError(f"--kernels {name} cannot run here; this machine and install have {', '.join(available)}")
    return CpuKernels(dtype, name, library) if library and name != "torch" else Kernels(dtype)
