"""Times our batch-invariant matmul against torch's, which on a GPU is cuBLAS, on the matrices of one layer."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.shard_trial import Trial, best_time_s
from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.kernels.selection import choose_kernels
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup.environment import open_device

# A step finds no weight in the card's L2 cache. So the matmuls take turns among copies that fill it several times.
COPIES_BYTES = {"cuda": 512 * 2**20, "cpu": 1}
REPLAYS = {"cuda": 40, "cpu": 1}  # enough to hide the wait for the last result


def layer_matrices(config: ModelConfig) -> dict[str, tuple[int, int]]:
    """Give the outputs and inputs of each. Experts are left out, since they run through another kernel."""
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    matrices = {"qkv": (queries + 2 * keys, config.hidden_size), "out": (config.hidden_size, queries)}
    if not config.num_local_experts:
        matrices["gate and up"] = (2 * config.intermediate_size, config.hidden_size)
        matrices["down"] = (config.hidden_size, config.intermediate_size)
    return matrices


@torch.inference_mode()
def compare_matmuls(trial: Trial) -> None:
    device = open_device(ShardSettings(device=trial.machine.kind), Placement())
    dtype = trial.machine.dtype
    kernels = choose_kernels(trial.kernels, dtype, device)
    rival = "cuBLAS" if device.kind == "cuda" else "torch"
    for rows in trial.sizes.matmul_rows:
        ours_s = {}
        theirs_s = {}
        for name, (outputs, inputs) in layer_matrices(trial.config).items():
            copies = math.ceil(COPIES_BYTES[device.kind] / (outputs * inputs * dtype.itemsize))
            weights = torch.randn((copies, outputs, inputs), dtype=dtype, device=device.torch).mul_(0.02)
            packed = [kernels.pack(weight) for weight in weights]
            x = torch.randn((rows, inputs), dtype=dtype, device=device.torch)
            ours_s[name] = _time_s(device, kernels.linear, x.to(kernels.activation_dtype), packed)
            theirs_s[name] = _time_s(device, functional.linear, x, list(weights))
        ours = sum(ours_s.values())
        theirs = sum(theirs_s.values())
        each = ", ".join(f"{name} {ours_s[name] / theirs_s[name] - 1:+.0%}" for name in ours_s)
        trial.report(
            f"matmul against {rival}, {rows} rows",
            f"{ours * 1e6:7.0f} us a layer against {theirs * 1e6:.0f}, {ours / theirs - 1:+.1%} in time ({each})",
        )


def _time_s(device: Device, multiply: Callable[[Tensor, Any], Tensor], x: Tensor, weights: list[Any]) -> float:
    """Time one matmul. On a GPU they are replayed from a graph, so that neither side is charged for launches."""

    def multiply_by_each() -> Tensor:
        for weight in weights:
            y = multiply(x, weight)
        return y

    return best_time_s(device.capture(multiply_by_each), REPLAYS[device.kind]) / len(weights)
