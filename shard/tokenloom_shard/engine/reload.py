"""Names a group's weights, and replaces them while it serves."""

from collections.abc import Callable
from pathlib import Path

import xxhash

from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_proto.fingerprints import HALF_DIGITS
from tokenloom_shard.checkpoint.config import FallbackConfig, read_config
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.engine.fingerprint import describe_arithmetic
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.hardware.memory import gigabytes
from tokenloom_shard.kernels.selection import choose_kernels
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.model.network import Network


def fingerprint(network: Network) -> str:
    """Every rank calls this."""
    weights = [network.group.collect_texts(network.digest), network.config]
    halves = [xxhash.xxh3_128_hexdigest(repr(facts).encode()) for facts in (weights, describe_arithmetic(network))]
    return "".join(half[:HALF_DIGITS] for half in halves)


def update(network: Network, on_opened: Callable[[Checkpoint], None], folder: str) -> str:
    """Every rank calls this. Gives the new fingerprint, or raises `InvalidRequest` on all.

    The new weights are loaded beside the old. Only when every rank has them are they copied over, in place, so that
    recorded steps and graphs stay valid.
    """
    if not isinstance(network, NativeNetwork):
        raise InvalidRequest("The weights of a model that transformers runs cannot be replaced while it serves")
    staged = network.group.all_or_none(lambda: _stage(network, Path(folder), on_opened), "The weights are unchanged.")
    for old, new in zip(network.tensors(), staged.tensors(), strict=True):
        old.copy_(new)
    network.digest = staged.digest
    return fingerprint(network)


def _stage(network: NativeNetwork, folder: Path, on_opened: Callable[[Checkpoint], None]) -> NativeNetwork:
    pooling_config, kernels = network.config.pooling, network.kernels
    config = (
        read_config(folder, pooling_config.task, pooling_config.forced_mode)
        if pooling_config
        else read_config(folder, "generate")
    )
    if isinstance(config, FallbackConfig):
        raise StartupError(f"In the new config.json, {config.reason}")
    if changed := [name for name, value in config if value != getattr(network.config, name) and name != "unused_keys"]:
        raise StartupError(f"The new config.json differs in {', '.join(changed)}")
    needed = sum({tensor.data_ptr(): tensor.nbytes for tensor in network.tensors()}.values())
    needed *= len(network.group.neighbours)
    if not isinstance(kernels.device, Gpu) and needed > kernels.device.free_bytes():  # a GPU refuses by itself
        raise StartupError(f"Not enough memory to hold another {gigabytes(needed)} meanwhile")
    packer = choose_kernels(kernels.name, kernels.dtype, kernels.device.scratch())
    checkpoint = Checkpoint(folder, bits=network.bits)
    on_opened(checkpoint)
    staged = type(network)(config, checkpoint, packer, network.group, network.context)
    if [(t.shape, t.dtype) for t in staged.tensors()] != [(t.shape, t.dtype) for t in network.tensors()]:
        raise StartupError("The new checkpoint is not quantised as the served one is")
    pairs = {(old.data_ptr(), new.data_ptr()) for old, new in zip(network.tensors(), staged.tensors(), strict=True)}
    if len(dict(pairs)) < len(pairs):
        raise StartupError("The new checkpoint has an lm_head of its own, and the served one is tied")
    return staged
