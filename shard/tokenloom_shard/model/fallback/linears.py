"""Hands a model's linear layers to our C kernels: weights stay in their type, and all else becomes float32."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.kernels.reference import Kernels

# The share of the parameters that may stay with torch. With more, as in stacked experts, it must keep all its threads.
MOST_LEFT = 0.1
PLAIN_CLASSES = ("Linear", "Conv1D", "FalconLinear")  # another subclass may do more than multiply
PACKED_WEIGHT = "tokenloom_weight"  # the attribute of a layer that has been taken over


def take_over_linears(model: PreTrainedModel, kernels: Kernels, run: Callable[[], object]) -> bool:
    """Change the model in place if that is worth it, and say whether it was. `run` makes one forward pass."""
    linears = _linears_called_by(run, model)
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    taken = {id(module.weight) for module in [*linears, *tables]}  # ids, so that each can be freed once it is packed
    if _share_left(model, taken) > MOST_LEFT:
        return False

    for tensor in [*model.parameters(), *model.buffers()]:
        if id(tensor) not in taken and tensor.is_floating_point():
            tensor.data = tensor.data.float()
    for layer in linears:
        _take_over(layer, kernels)
    for table in tables:
        table.register_forward_hook(lambda _table, _ids, rows: rows.float())
    return True


def packed_weights(model: nn.Module) -> Iterator[Weight]:
    """Give the weights that have left the model's parameters for our kernels."""
    return (getattr(layer, PACKED_WEIGHT) for layer in model.modules() if hasattr(layer, PACKED_WEIGHT))


def _linears_called_by(run: Callable[[], object], model: PreTrainedModel) -> list[nn.Linear | Conv1D]:
    """A model may use the weights of the other linear layers in ways of its own, so those must stay as they are."""
    called: dict[nn.Linear | Conv1D, None] = {}  # a set that keeps its order
    hooks = [
        module.register_forward_pre_hook(lambda layer, _inputs: called.setdefault(layer))
        for module in model.modules()
        if isinstance(module, nn.Linear | Conv1D) and type(module).__name__ in PLAIN_CLASSES
    ]
    run()
    for hook in hooks:
        hook.remove()
    return list(called)


def _share_left(model: Any, taken: set[int]) -> float:
    """Give the share of the text model's parameters that torch would still use. A vision encoder never runs here."""
    text_model = model.get_decoder() if "vision_config" in model.config.sub_configs else model
    left: int = sum(parameter.numel() for parameter in text_model.parameters() if id(parameter) not in taken)
    total: int = text_model.num_parameters()
    return left / total


def _take_over(layer: nn.Linear | Conv1D, kernels: Kernels) -> None:
    weight = kernels.pack(layer.weight.T if isinstance(layer, Conv1D) else layer.weight, layer.bias)
    layer.forward = partial(_multiply, kernels, weight)  # type: ignore[method-assign]
    setattr(layer, PACKED_WEIGHT, weight)
    # Models ask a weight for its type and shape. This one takes no memory, and any other use of it shows as NaN.
    layer.weight = nn.Parameter(torch.tensor(math.nan).expand(layer.weight.shape))


def _multiply(kernels: Kernels, weight: Weight, x: Tensor) -> Tensor:
    rows = x.reshape(-1, weight.inputs).float().contiguous()
    return kernels.linear(rows, weight).contiguous().view(*x.shape[:-1], weight.outputs)
