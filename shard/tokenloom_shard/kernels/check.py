"""Runs each fast kernel beside its torch version, on this device. Compilers and drivers differ from those we tested."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from tokenloom_shard.kernels.cases import Case, Inputs, Run
from tokenloom_shard.kernels.reference import Kernels

TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


class Mismatch(Exception):
    """A kernel's results are wrong."""


class Unusable(Mismatch):
    """A kernel could not be built or launched."""


def check_kernels(fast: Kernels, cases: Iterable[Case], most_rows: int) -> bool:
    """Raise `Mismatch` if a kernel is wrong. Otherwise say whether a row's bits were the same in every batch.

    This also compiles every kernel that a step of up to `most_rows` tokens can need.
    """
    is_invariant = True
    for case in dict.fromkeys(cases):
        try:
            run = case.prepare(Inputs(fast, most_rows))
            is_invariant &= compare(run, fast, case.tolerance(TOLERANCE[fast.dtype]))
        except Mismatch as error:
            raise Mismatch(f"{case} {error}") from None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers raise many kinds
            raise Unusable(f"{case} failed: {type(error).__name__}: {error}") from error
    return is_invariant


def compare(run: Run, fast: Kernels, tolerance: float) -> bool:
    """Check one case, as `check_kernels` does all."""
    results = list(run(fast))
    with _full_precision():
        expected = next(run(Kernels(torch.float32, fast.device))).float()
    for result in results:
        last_rows = expected[-len(result) :]
        if not torch.allclose(result.float(), last_rows, rtol=tolerance, atol=tolerance):
            raise Mismatch(f"is off by {(result - last_rows).abs().max():.3g}")
    return all(torch.equal(result, results[0][-len(result) :]) for result in results)


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Keep torch from multiplying float32 as TF32, which a variable can ask for and is too coarse for a reference."""
    usual = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(usual)
