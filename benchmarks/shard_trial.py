"""What the parts of the shard benchmark share: the model, the sizes of the work, and the device's own ceilings."""

import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.hardware.ranks import Placement
from tokenloom_shard.model.blueprint import Blueprint
from tokenloom_shard.settings import ShardSettings
from tokenloom_shard.startup.environment import open_device


@dataclass(frozen=True)
class Sizes:
    """How much work each figure is taken on. A batch or a context is cut down if the cache cannot hold it."""

    timed_steps: int = 128
    lone_context: int = 64
    batch: int = 64
    batch_context: int = 1000
    prompt: int = 4096
    long_context: int = 32768
    turns: tuple[int, ...] = (8, 64)
    matmul_rows: tuple[int, ...] = (1, 64, 512, 4096)
    repeats: int = 5


@dataclass(frozen=True)
class Machine:
    """A device, and what it was measured to do."""

    kind: str
    name: str
    dtype: torch.dtype
    free_bytes: int
    bytes_per_s: float
    flops: float


@dataclass(frozen=True)
class Trial:
    """One shape on one device."""

    name: str
    folder: Path  # holds the config.json
    config: ModelConfig
    sizes: Sizes
    machine: Machine
    kernels: str
    cache_tokens: int | None  # None: what fits

    def report(self, figure: str, text: str) -> None:
        print(f"{self.name:8} {figure + ':':44} {text}", flush=True)

    def random_prompt(self, length: int) -> list[int]:
        return random.choices(range(self.config.vocab_size), k=length)

    @property
    def weight_bytes(self) -> int:
        return Blueprint(self.config).num_parameters * self.machine.dtype.itemsize

    @property
    def cache_bytes_per_token(self) -> int:
        config = self.config
        values = config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
        return values * self.machine.dtype.itemsize

    def describe_decode(self, count: int, step_s: float, context: float) -> str:
        """Set a step for `count` sequences of `context` tokens against the time to read the weights and the cache."""
        config = self.config
        text = f"{step_s * 1e3:7.2f} ms a step, {count / step_s:6.0f} tokens/s"
        if config.num_local_experts and count > 1:  # how many experts such a step reads is not known
            return text
        weights = config.num_hidden_layers * self._layer_weights + config.hidden_size * config.vocab_size
        rate = (weights * self.machine.dtype.itemsize + count * context * self.cache_bytes_per_token) / step_s
        return f"{text}, {rate / 1e9:4.0f} GB/s, {rate / self.machine.bytes_per_s:.1%} of the bandwidth"

    def describe_prefill(self, length: int, prefill_s: float) -> str:
        """Count only work that is needed: past its q, k and v, the last layer matters for the last token alone."""
        config = self.config
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        multiplied = (config.num_hidden_layers - 1) * self._layer_weights + config.hidden_size * (queries + 2 * keys)
        attended = config.num_hidden_layers * length * queries  # two matmuls, over half the prompt on average
        rate = 2 * length * (multiplied + attended) / prefill_s
        text = f"{prefill_s * 1e3:7.1f} ms, {length / prefill_s:6.0f} tokens/s"
        return f"{text}, {rate / 1e12:.1f} TFLOP/s, {rate / self.machine.flops:.1%} of the matrix rate"

    @property
    def _layer_weights(self) -> int:
        """The weights of a layer that one token is multiplied by."""
        config = self.config
        attention = 2 * (config.num_attention_heads + config.num_key_value_heads) * config.head_dim
        mlp = 3 * config.intermediate_size
        if config.num_local_experts:
            mlp = config.num_local_experts + 3 * config.num_experts_per_tok * config.moe_intermediate_size
        return config.hidden_size * (attention + mlp)


def best_time_s(work: Callable[[], Tensor], repeats: int) -> float:
    """Time the work in three rounds, after one to warm up, and give the best round's mean."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        for _ in range(repeats):
            result = work()
        result.view(-1)[0].item()  # waits for the device
        times.append((time.perf_counter() - start) / repeats)
    return min(times[1:])


def measure_machine(kind: str) -> Machine:
    """Time a copy, with reads and writes counted, and a large matmul."""
    device = open_device(ShardSettings(device=kind), Placement())
    free_bytes = device.free_bytes()
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # Triton's interpreter cannot multiply bfloat16
    dtype = torch.bfloat16 if device.has_bfloat16 and not is_interpreted else torch.float16
    length, side = (2**30, 8192) if kind == "cuda" else (2**22, 128)
    source, target = torch.ones((2, length), dtype=dtype, device=device.torch)
    matrix = torch.randn((side, side), dtype=dtype, device=device.torch)
    bytes_per_s = 2 * source.nbytes / best_time_s(lambda: target.copy_(source), 10)
    flops = 2 * side**3 / best_time_s(lambda: matrix @ matrix, 10)
    return Machine(kind, device.name or "The CPU", dtype, free_bytes, bytes_per_s, flops)
