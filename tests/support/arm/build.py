"""Cross-compiles the C library, with `guest.c` as its main program."""

import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

import tokenloom_shard.kernels

COMPILER = "aarch64-linux-gnu-gcc"
QEMU = "qemu-aarch64"
PACKAGES = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
FLAGS = ["-O3", "-g0", "-std=gnu11", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-fPIC"]  # as in setup.py
SOURCES = Path(tokenloom_shard.kernels.__file__).with_name("c")
OBJECTS = Path(__file__).parents[3] / "build/arm"


def require_tools():
    missing = [tool for tool in (COMPILER, QEMU) if not shutil.which(tool)]
    if missing:
        stop = pytest.fail if os.environ.get("REQUIRE_ARM") else pytest.skip
        stop(f"the Arm kernels need {' and '.join(missing)}; on Debian: apt-get install {PACKAGES}")


@functools.cache
def build_program():
    """Give the program's path. Whatever an earlier run has compiled from the same text is used again."""
    require_tools()
    OBJECTS.mkdir(parents=True, exist_ok=True)
    objects = [_compile(source) for source in [*sorted(SOURCES.glob("*.c")), Path(__file__).with_name("guest.c")]]
    # At a fixed address it would lie where some builds of Python do.
    arguments = ["-static-pie", "-Wl,--wrap=memset", *objects, "-lm"]
    return _make("program", str(arguments).encode(), arguments)


def _compile(source):
    text = subprocess.check_output([COMPILER, *FLAGS, "-I", SOURCES, "-E", "-P", source])
    return _make(f"{source.stem}.o", text, ["-I", SOURCES, "-c", source])


def _make(name, content, arguments):
    version = subprocess.check_output([COMPILER, "--version"])
    digest = hashlib.sha256(version + str(FLAGS).encode() + content).hexdigest()
    path = OBJECTS / f"{digest[:16]}-{name}"
    if not path.exists():
        unfinished = OBJECTS / f"{os.getpid()}-{name}"
        subprocess.run([COMPILER, *FLAGS, *arguments, "-o", unfinished], check=True)
        unfinished.rename(path)
    return path
