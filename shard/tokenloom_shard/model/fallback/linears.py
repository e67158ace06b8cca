"""Hands a model's linear layers to our C kernels: weights stay in their type, and all else becomes float32."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tokenloom_shard.kernels.reference import Kernels, Weight

MOST_LEFT = 0.1  # of the parameters; with more, as in a mixture's stacked experts, torch must keep all its threads


def take_over_linears(model: Any, kernels: Kernels, run: Callable[[], object]) -> bool:
    """Only the layers that `run` calls, since a model may use others' weights in ways of its own."""
    called: dict[Any, None] = {}
    layers = [module for module in model.modules() if isinstance(module, nn.Linear | Conv1D)]
    plain = [layer for layer in layers if type(layer).__name__ in ("Linear", "Conv1D", "FalconLinear")]
    hooks = [layer.register_forward_pre_hook(lambda layer, _: called.setdefault(layer)) for layer in plain]
    run()
    for hook in hooks:
        hook.remove()
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    taken = {id(module.weight) for module in [*called, *tables]}  # not the tensors, which are freed one by one
    text = model.get_decoder() if "vision_config" in model.config.sub_configs else model  # a tower is never run here
    if sum(p.numel() for p in text.parameters() if id(p) not in taken) > MOST_LEFT * text.num_parameters():
        return False

    for tensor in [*model.parameters(), *model.buffers()]:
        if id(tensor) not in taken and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    for layer in called:
        weight = kernels.pack(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)
        layer.forward = partial(_multiply, kernels, weight)
        layer.weight = nn.Parameter(torch.tensor(math.nan).expand(layer.weight.shape))  # models ask for its type
    for table in tables:
        table.register_forward_hook(lambda _, __, rows: rows.float())
    return True


def _multiply(kernels: Kernels, weight: Weight, x: Tensor) -> Tensor:
    rows = x.reshape(-1, weight.inputs).float().contiguous()
    return kernels.linear(rows, weight).contiguous().view(*x.shape[:-1], weight.outputs)
