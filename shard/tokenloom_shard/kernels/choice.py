"""Picks the kernels for this device."""

import importlib.util
import logging
import os

import torch

from tokenloom_proto.errors import StartupError
from tokenloom_shard.device import Device, Gpu
from tokenloom_shard.group import Group
from tokenloom_shard.kernels.c_abi import built_library
from tokenloom_shard.kernels.check import Mismatch, check_kernels
from tokenloom_shard.kernels.cpu import CpuKernels
from tokenloom_shard.kernels.reference import Attention, Kernels

log = logging.getLogger(__name__)

C_SETS = ("avx512", "avx512f", "avx2", "portable")
ON_TORCH = "the model runs on plain torch: several times slower, and with answers that can vary with the batch"


def available_kernels(device: Device) -> list[str]:
    """Fastest first. Triton's interpreter, which is for tests, comes last."""
    triton, library = ["triton"] if importlib.util.find_spec("triton") else [], built_library()
    if isinstance(device, Gpu):
        return [*triton, "torch"]
    compiled = [name for name in C_SETS if library and library.tl_kernels(name.encode())]
    return [*compiled, "torch", *(triton if os.environ.get("TRITON_INTERPRET") == "1" else [])]


def choose_kernels(name: str, dtype: torch.dtype, device: Device) -> Kernels:
    available, library = available_kernels(device), built_library()
    if name == "auto":
        name = available[0]
        if name == "torch" and isinstance(device, Gpu):
            log.warning(f"Triton is not installed, so {ON_TORCH}.")
        elif name == "torch":
            log.warning(f"The C kernels were not built, so {ON_TORCH}. Install a C compiler, then tokenloom again.")
    if name not in available:
        raise StartupError(f"--kernels {name} cannot run on {device.torch} here; these can: {', '.join(available)}")
    if name == "triton":
        from tokenloom_shard.kernels.gpu import TritonKernels  # CPU installs have no Triton

        return TritonKernels(dtype, device)
    return CpuKernels(dtype, device, name, library) if library and name != "torch" else Kernels(dtype, device)


def checked_kernels(
    name: str, dtype: torch.dtype, device: Device, group: Group, attentions: list[Attention], extras: list[str]
) -> Kernels:
    """The chosen kernels if they are right on every rank, and otherwise torch on all."""
    kernels, is_right = choose_kernels(name, dtype, device), True
    if kernels.name != "torch":
        try:
            trial = choose_kernels(kernels.name, dtype, device.scratch())
            kernels.batch_invariant = check_kernels(trial, attentions, extras)
            if not kernels.batch_invariant:
                log.warning(f"On {device.torch} the last bits of the {kernels.name} kernels VARY WITH THE BATCH.")
        except Mismatch as error:
            is_right = False
            log.error(f"THE {kernels.name.upper()} KERNELS ARE WRONG ON {device.torch}, so {ON_TORCH}. {error}")
    kernels.batch_invariant = all(group.collect(kernels.batch_invariant))
    return kernels if all(group.collect(is_right)) else Kernels(dtype, device)
