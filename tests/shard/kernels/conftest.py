"""Each fast set: C on every instruction set that this machine has or can emulate, and Triton's interpreter."""

import os
import platform
import subprocess
from pathlib import Path

import pytest
import torch

import tokenloom_shard.kernels
from tests.support.arm.host import CPUS, ArmLibrary
from tests.support.engines import C_KERNELS, FLOAT_KERNELS
from tests.support.interpreter import prepare_interpreter
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.kernels.cpu import CpuKernels
from tokenloom_shard.kernels.cpu.abi import built_library, open_library
from tokenloom_shard.kernels.selection import choose_kernels

EMULATED = ["avx512"] if platform.machine() == "x86_64" and "avx512" not in C_KERNELS else []
ON_ARM = [f"arm-{name}" for name in os.environ.get("ARM_KERNELS", "").split()]  # too slow to run unasked


@pytest.fixture(
    scope="session", params=[*FLOAT_KERNELS, *EMULATED, *ON_ARM, pytest.param("triton", marks=pytest.mark.slow)]
)
def make(request):
    if request.param == "triton":
        prepare_interpreter()
        return lambda dtype=torch.float32: interpreted(dtype)
    return c_kernels_maker(request)


@pytest.fixture(scope="session", params=[*C_KERNELS, *EMULATED, *ON_ARM])
def integer_kernels(request):
    """Each C set, including those that `make` leaves out because only their integer matmuls are their own."""
    return c_kernels_maker(request)()


@pytest.fixture(scope="session")
def emulated_library(tmp_path_factory):
    """A fixture by itself, so that it is compiled once, however often the tests come back to its set."""
    path = tmp_path_factory.mktemp("c") / "c.so"
    sources = Path(tokenloom_shard.kernels.__file__).with_name("c")
    flags = ["-Og", "-march=native", "-shared", "-fPIC", "-pthread", "-ffp-contract=off", "-Wno-psabi"]
    files = [sources / f"{name}.c" for name in ("avx512", "integer_avx512vnni", "library", "threads")]
    subprocess.run(["cc", *flags, "-DEMULATE_AVX512", *files, "-lm", "-o", path], check=True)
    return open_library(str(path))


def c_kernels_maker(request):
    if request.param in ON_ARM:
        name = request.param.removeprefix("arm-")
        emulated = ArmLibrary(CPUS[name])
        request.addfinalizer(emulated.close)
        return lambda dtype=torch.float32: CpuKernels(dtype, Device(), name, emulated)
    library = request.getfixturevalue("emulated_library") if request.param in EMULATED else built_library()
    library.tl_start_threads(2)
    return lambda dtype=torch.float32: CpuKernels(dtype, Device(), request.param, library)


def interpreted(dtype):
    if dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter cannot multiply bfloat16")
    return choose_kernels("triton", dtype, Device())
