"""What decides the bits of a group's answers, apart from its weights. The fingerprint covers all of it."""

import importlib
import platform

import torch

from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.model.network import Network

# Raise this with any change to the bits of a token or a logprob: in a kernel of any set, in a tile that cuts a sum, in
# a network, or in the sampler. Otherwise, during a rolling upgrade, a sequence would resume on other arithmetic.
# tests/shard/engine/test_arithmetic.py checks it against recorded outputs.
ARITHMETIC_VERSION = 1


def describe_arithmetic(network: Network) -> list[object]:
    """Another library's version counts only where that library computes."""
    kernels = network.kernels
    is_native = isinstance(network, NativeNetwork)
    facts = [ARITHMETIC_VERSION, kernels.dtype, kernels.name, kernels.device.name, platform.machine()]
    if kernels.name == "triton":
        facts += [_version("triton"), _version("torch")]
    if kernels.name == "torch" or not is_native:
        facts += [_version("torch"), torch.backends.cpu.get_cpu_capability()]
    if not is_native:
        facts.append(_version("transformers"))
    return facts


def _version(module: str) -> str:
    return str(importlib.import_module(module).__version__)
