"""Picks the kernels for this device, and decides what follows if they fail the start-up check."""

import importlib.util
import logging
import os
from collections.abc import Iterable

import torch

from tokenloom_proto.errors import StartupError
from tokenloom_shard.hardware.device import Device, Gpu
from tokenloom_shard.hardware.ranks import TensorParallelGroup
from tokenloom_shard.kernels.cases import Case
from tokenloom_shard.kernels.check import Mismatch, Unusable, check_kernels
from tokenloom_shard.kernels.cpu import CpuKernels
from tokenloom_shard.kernels.cpu.abi import built_library
from tokenloom_shard.kernels.reference import Kernels

log = logging.getLogger(__name__)

FEW_ROWS = 257  # the largest batch in a check that has no step's limits to go by
C_SETS = ("avx512", "avx512vnni", "avx512f", "avxvnni", "avx2", "dotprod", "portable")
ON_TORCH = "the model runs on plain torch: several times slower, and with answers that can vary with the batch"
TRITON_NEEDS = "Triton needs a C compiler, Python's headers (Python.h), and a TRITON_CACHE_DIR that it can write to"
TORCH_OFFER = "--kernels torch serves without them, but many times slower"


def available_kernels(device: Device) -> list[str]:
    """Name the kernels that can run on this device, fastest first. Triton's interpreter, for tests, comes last."""
    has_triton = bool(importlib.util.find_spec("triton"))
    if isinstance(device, Gpu):
        return ["triton", "torch"] if has_triton else ["torch"]
    library = built_library()
    names = [name for name in C_SETS if library and library.tl_kernels(name.encode())]
    names.append("torch")
    if has_triton and os.environ.get("TRITON_INTERPRET") == "1":
        names.append("triton")
    return names


def choose_kernels(name: str, dtype: torch.dtype, device: Device) -> Kernels:
    """Give the kernels of this name, or for "auto" the fastest. They are not yet checked."""
    available = available_kernels(device)
    if name == "auto":
        name = available[0]
        if name == "torch" and isinstance(device, Gpu):
            raise StartupError(f"The GPU kernels need Triton, which is not installed. {TORCH_OFFER}")
        if name == "torch":
            log.warning(f"The C kernels were not built, so {ON_TORCH}. Install a C compiler, then tokenloom again.")
    if name not in available:
        raise StartupError(f"--kernels {name} cannot run on {device.torch} here; these can: {', '.join(available)}")
    if name == "torch":
        return Kernels(dtype, device)
    if name == "triton":
        from tokenloom_shard.kernels.gpu import TritonKernels  # CPU installs have no Triton

        return TritonKernels(dtype, device)
    library = built_library()
    assert library
    return CpuKernels(dtype, device, name, library)


def pass_check(kernels: Kernels, cases: Iterable[Case], most_rows: int, group: TensorParallelGroup) -> bool:
    """Say whether the kernels are right on every rank, all of which call this. It also settles `batch_invariant`.

    A CPU can go on with plain torch. On a GPU that is too slow to pass for a healthy server, so the start stops.
    """
    failure = "" if kernels.name == "torch" else _check_on_this_rank(kernels, cases, most_rows)
    kernels.batch_invariant = all(group.all_gather_ints(kernels.batch_invariant))
    failures = [text for text in group.all_gather_texts(failure) if text]
    if failures and isinstance(kernels.device, Gpu):
        raise StartupError(f"The GPU kernels fail their check {failure or failures[0]}. {TORCH_OFFER}")
    if failure:
        log.error(f"THE {kernels.name.upper()} KERNELS ARE WRONG, so {ON_TORCH}. They failed {failure}")
    return not failures


def _check_on_this_rank(kernels: Kernels, cases: Iterable[Case], most_rows: int) -> str:
    """Say what is wrong with the kernels, if anything. Clears `batch_invariant` if a row's bits vary."""
    # A second instance packs the check's weights, so that they are freed afterwards.
    trial = choose_kernels(kernels.name, kernels.dtype, kernels.device.scratch())
    try:
        is_invariant = check_kernels(trial, cases, most_rows)
    except Mismatch as error:
        failure = f"on {trial.device.torch}: {error}"
        if isinstance(error, Unusable) and kernels.name == "triton":
            failure += f"\n{TRITON_NEEDS}"
        return failure
    if not is_invariant:
        kernels.batch_invariant = False
        log.warning(f"On {trial.device.torch} the last bits of the {trial.name} kernels VARY WITH THE BATCH.")
    return ""


def checked_kernels(kernels: Kernels, cases: Iterable[Case], group: TensorParallelGroup) -> Kernels:
    """Give these kernels if they pass a check with few rows, and otherwise plain torch."""
    if pass_check(kernels, cases, FEW_ROWS, group):
        return kernels
    return Kernels(kernels.dtype, kernels.device)
