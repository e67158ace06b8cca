"""Times a shard through its gRPC API, on random weights of real shapes, against what the device itself measures.

usage: python -m benchmarks.shard [--shapes 1B,8B] [--device cuda]
"""

import argparse
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from multiprocessing.synchronize import Event
from pathlib import Path

import grpc
import torch
import xxhash

from tokenloom_proto.transport import OPTIONS
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import ShardStub
from tokenloom_shard.group import Placement
from tokenloom_shard.loading import load_engine
from tokenloom_shard.model.checkpoint import Checkpoint
from tokenloom_shard.model.config import ModelConfig, read_config
from tokenloom_shard.rpc.ports import serve
from tokenloom_shard.settings import GrpcSettings, ShardSettings

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": ((64, 128, 2, 2, 1), 1024),
    "1B": ((2048, 8192, 16, 32, 8), 128256),  # Llama 3.2
    "8B": ((4096, 14336, 32, 32, 8), 128256),  # Llama 3.1
}
NEW_TOKENS = 128
PROMPT_TOKENS = 4096


class RandomCheckpoint(Checkpoint):
    def __init__(self, folder: Path, device: str) -> None:
        self.folder, self.unread, self.digest, self._device = folder, set(), xxhash.xxh3_128(), device
        self._headers, self._quantized = {}, {}

    def read(self, name: str, shape: tuple[int, ...], *part: range) -> torch.Tensor:
        weight = torch.randn((*map(len, part), *shape[len(part) :]), dtype=torch.bfloat16, device=self._device) * 0.02
        return weight + 1 if "norm" in name else weight

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16


def run_shard(folder: Path, device: str, ready: Event) -> None:
    settings = ShardSettings.model_validate({"device": device})
    engine = load_engine("random", RandomCheckpoint(folder, device), settings, Placement())
    serve(engine, folder, f"unix:{folder}/shard", GrpcSettings(), ready.set)


def measure_device(device: str) -> tuple[float, float]:
    """Bytes a second of a copy, reads and writes counted, and FLOP/s of a large bf16 product."""

    def best_s(work: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(9):
                work()
            work().view(-1)[0].item()  # waits for the device
            times.append((time.perf_counter() - start) / 10)
        return min(times)

    size, side = (2**30, 8192) if device == "cuda" else (2**25, 256)
    source, target = torch.ones((2, size), dtype=torch.bfloat16, device=device)
    matrix = torch.randn((side, side), dtype=torch.bfloat16, device=device)
    return 2 * source.nbytes / best_s(lambda: target.copy_(source)), 2 * side**3 / best_s(lambda: matrix @ matrix)


def step_times(stub: ShardStub, config: ModelConfig, count: int, length: int, new: int) -> list[float]:
    """When the request was sent, and then when each step came in which all the sequences drew a token."""
    stream = stub.Decode(pb.DecodeRequest(), timeout=300)
    request = pb.PrefillRequest(handle=next(stream).handle)
    for id_ in range(count):
        prompt = random.choices(range(config.vocab_size), k=length)
        request.sequences.add(id=id_, prompt_ids=prompt, stopping=pb.Stopping(max_new_tokens=new, ignore_eos=True))
    times = [time.perf_counter()]
    stub.Prefill(request)
    while count:
        outputs = next(stream).outputs
        if len(outputs) == len(request.sequences):
            times.append(time.perf_counter())
        if errors := [output.finish.message for output in outputs if output.finish.message]:
            raise SystemExit(errors[0])
        count -= sum(output.HasField("finish") for output in outputs)
    stream.cancel()
    return times


def report(name: str, stub: ShardStub, config: ModelConfig, bandwidth: float, flops: float) -> None:
    q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    layers, hidden = config.num_hidden_layers, config.hidden_size
    layer_weights = hidden * (2 * q + 2 * kv + 3 * config.intermediate_size)
    last_skipped = hidden * (q + 3 * config.intermediate_size)
    # In a batch, the first sequences must still be running when the last prompt has been read.
    for count, length, new in [(1, 64, NEW_TOKENS), (64, 1000, 3 * NEW_TOKENS)]:
        times = step_times(stub, config, count, length, new)[1:][:NEW_TOKENS]
        step_s = statistics.median(later - earlier for earlier, later in itertools.pairwise(times))
        read = 2 * (
            layers * layer_weights + hidden * config.vocab_size + count * (length + NEW_TOKENS // 2) * layers * 2 * kv
        )
        print(
            f"{name:5} decode, {count:2} x {length:4} tokens: {count / step_s:8.0f} tokens/s, "
            f"{read / step_s / 1e9:6.0f} GB/s, {read / step_s / bandwidth:6.1%} of the bandwidth"
        )
    runs = [step_times(stub, config, 1, PROMPT_TOKENS, 1) for _ in range(5)]
    prefill_s = statistics.median(first - sent for sent, first in runs)
    done = 2 * PROMPT_TOKENS * (layers * layer_weights - last_skipped + layers * PROMPT_TOKENS * q)
    print(
        f"{name:5} prefill,     {PROMPT_TOKENS} tokens: {PROMPT_TOKENS / prefill_s:8.0f} tokens/s, "
        f"{done / prefill_s / 1e12:6.1f} TFLOP/s, {done / prefill_s / flops:6.1%} of the matrix rate"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", default="1B,8B")
    parser.add_argument("--device", default="cuda")
    flags, spawning = parser.parse_args(), multiprocessing.get_context("spawn")
    with spawning.Pool(1) as pool:  # a process of its own gives the memory back
        bandwidth, flops = pool.apply(measure_device, [flags.device])
    print(f"The device measures {bandwidth / 1e9:.0f} GB/s and {flops / 1e12:.1f} TFLOP/s")

    for name in flags.shapes.split(","):
        sizes, vocab_size = SHAPES[name]
        config = {"model_type": "llama", "vocab_size": vocab_size, "max_position_embeddings": 131072}
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config | dict(zip(FIELDS, sizes, strict=True))))
            ready = spawning.Event()
            shard = spawning.Process(target=run_shard, args=[Path(folder), flags.device, ready], daemon=True)
            shard.start()
            while not ready.wait(0.5):
                if not shard.is_alive():
                    raise SystemExit(f"The shard for {name} failed to start")
            with grpc.insecure_channel(f"unix:{folder}/shard", [*OPTIONS, ("grpc.enable_http_proxy", 0)]) as channel:
                stub = ShardStub(channel)
                info = stub.Info(pb.InfoRequest())
                print(f"{name:5} {info.kernels} kernels, batch-invariant: {info.batch_invariant}")
                report(name, stub, read_config(Path(folder)), bandwidth, flops)
            shard.kill()
            shard.join()


if __name__ == "__main__":
    main()
