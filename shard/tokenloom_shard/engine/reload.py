"""Replaces a network's weights while it serves."""

from collections.abc import Callable
from pathlib import Path

from tokenloom_proto.errors import InvalidRequest, StartupError
from tokenloom_shard.checkpoint.config import FallbackConfig, ModelConfig, read_config
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.hardware.device import Gpu
from tokenloom_shard.hardware.memory import gigabytes
from tokenloom_shard.kernels.selection import choose_kernels
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.model.network import Network
from tokenloom_text.gguf.folder import converted_folder


def replace_weights(network: Network, folder: Path, on_opened: Callable[[Checkpoint], None]) -> None:
    """Every rank calls this. If it fails on any, it raises `InvalidRequest` on all, and changes nothing.

    The new weights are loaded beside the old. Only when every rank has them are they copied over, in place, so that
    recorded steps and graphs stay valid.
    """
    if not isinstance(network, NativeNetwork):
        raise InvalidRequest("The weights of a model that transformers runs cannot be replaced while it serves")
    staged = network.group.all_or_none(lambda: _stage(network, folder, on_opened), "The weights are unchanged.")
    network.is_updated = True
    for old, new in zip(network.tensors(), staged.tensors(), strict=True):
        old.copy_(new)
    network.digest = staged.digest


def _stage(network: NativeNetwork, folder: Path, on_opened: Callable[[Checkpoint], None]) -> NativeNetwork:
    """Load a folder or a GGUF file as a second network, whose tensors match the served one's one for one."""
    if folder.is_file():
        folder = converted_folder(folder)  # which refuses any but a GGUF file
    config = _read_same_config(network, folder)
    _check_memory(network)
    kernels = network.kernels
    packer = choose_kernels(kernels.name, kernels.dtype, kernels.device.scratch())
    checkpoint = Checkpoint(folder, bits=network.bits)
    on_opened(checkpoint)
    staged = type(network)(config, checkpoint, packer, network.group, network.context_length)

    if _layout(staged) != _layout(network):
        raise StartupError("The new checkpoint is not quantised as the served one is")
    sources: dict[int, int] = {}  # the new tensor's address by the old one's
    for old, new in zip(network.tensors(), staged.tensors(), strict=True):
        if sources.setdefault(old.data_ptr(), new.data_ptr()) != new.data_ptr():
            raise StartupError("The new checkpoint has an lm_head of its own, and the served one is tied")
    return staged


def _layout(network: NativeNetwork) -> list[object]:
    """Give what recorded steps take for granted. The cases have the formats, some of which are alike in size."""
    return [*((tensor.shape, tensor.dtype) for tensor in network.tensors()), *network.kernel_cases(has_adapters=False)]


def _read_same_config(network: NativeNetwork, folder: Path) -> ModelConfig:
    pooling = network.config.pooling
    config = read_config(folder, pooling.task, pooling.forced_mode) if pooling else read_config(folder, "generate")
    if isinstance(config, FallbackConfig):
        raise StartupError(f"In the new config.json, {config.reason}")
    config.runs_prediction_head = network.config.runs_prediction_head
    config.kv_cache_dtype = network.config.kv_cache_dtype
    changed = [name for name, value in config if value != getattr(network.config, name) and name != "unused_keys"]
    if changed:
        raise StartupError(f"The new config.json differs in {', '.join(changed)}")
    return config


def _check_memory(network: NativeNetwork) -> None:
    device = network.kernels.device
    if isinstance(device, Gpu):  # it refuses by itself
        return
    own_bytes = sum({tensor.data_ptr(): tensor.nbytes for tensor in network.tensors()}.values())
    if network.weights_origin == "mapped" and not network.is_updated:
        own_bytes *= 2  # a mapping counts as free, and is copied once it is written
    needed = own_bytes * len(network.group.neighbours)
    if needed > device.free_bytes():
        raise StartupError(f"Not enough memory to hold another {gigabytes(needed)} meanwhile")
