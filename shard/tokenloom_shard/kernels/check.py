"""Runs each fast kernel beside its torch version, on this device. Compilers and drivers differ from those we tested."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from tokenloom_shard.kernels.cases import Case, Inputs, Run
from tokenloom_shard.kernels.reference import Kernels

TOLERANCE = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}
# Rounding inputs to 8 bits makes errors of about 1% of the results, and now and then of many times that. So there it is
# the root mean square of the errors that is judged, as a share of the results'.
ROUNDED_TOLERANCE = 0.06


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
            is_invariant &= _compare(case, run, fast)
        except Mismatch as error:
            raise Mismatch(f"{case} {error}") from None
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers raise many kinds
            raise Unusable(f"{case} failed: {type(error).__name__}: {error}") from error
    return is_invariant


def _compare(case: Case, run: Run, fast: Kernels) -> bool:
    """Check one case, as `check_kernels` does all."""
    results = list(run(fast))
    with _full_precision():
        expected = next(run(Kernels(torch.float32, fast.device))).float()
    tolerance = case.tolerance(TOLERANCE[fast.dtype])
    is_rounded = any(map(fast.rounds_inputs, case.weight_formats()))
    for result in results:
        last_rows = expected[-len(result) :]
        if is_rounded:
            is_close = _root_mean_square(result - last_rows) <= ROUNDED_TOLERANCE * _root_mean_square(expected)
        else:
            is_close = torch.allclose(result.float(), last_rows, rtol=tolerance, atol=tolerance)
        if not is_close:
            raise Mismatch(f"is off by {(result - last_rows).abs().max():.3g}")
    return all(torch.equal(result, results[0][-len(result) :]) for result in results)


def _root_mean_square(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Keep torch from multiplying float32 as TF32, which a variable can ask for and is too coarse for a reference."""
    usual = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(usual)
