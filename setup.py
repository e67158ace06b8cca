"""Builds the CPU kernels: a plain C library, loaded with ctypes, that links neither Python nor torch."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("shard/tokenloom_shard/kernels/c")
FLAGS = [
    *("-O3", "-g0", "-std=gnu11", "-fno-math-errno", "-pthread"),
    "-ffp-contract=off",  # or the compiler could fuse a multiply and an add in one tile shape and not in another
    "-falign-loops=64",  # or a matmul's speed varies by 6% with where its inner loop happens to lie
]

setup(
    ext_modules=[
        Extension(
            "tokenloom_shard.kernels._c",
            sources=sorted(map(str, SOURCES.glob("*.c"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=FLAGS,
            libraries=["m", "pthread"],
            py_limited_api=True,
            optional=True,  # without a compiler the shard runs on torch, and says so
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
