"""What the decoder and the encoder share: a rank's part of the weights, and how ranks add up their results."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_shard.adapters.slots import Slots
from tokenloom_shard.batch import Batch
from tokenloom_shard.group import Group
from tokenloom_shard.kernels.reference import Attention, Features, Kernels, Site
from tokenloom_shard.model.checkpoint import Checkpoint
from tokenloom_shard.model.config import ModelConfig
from tokenloom_shard.model.head import load_head
from tokenloom_shard.model.rotary import rotary_table
from tokenloom_shard.model.split import split
from tokenloom_shard.sequence import Sequence

Linear = tuple[Tensor, Tensor | None]  # weight and bias


class Network(ABC):
    """Written against the kernels' interface. Each rank runs it on its own share of the weights."""

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, group: Group, context: int):
        self.config = config
        self.kernels = kernels
        self.group = group
        self._checkpoint = checkpoint
        share, dim = split(config, group.size)[group.rank], config.head_dim
        self._queries = (config.num_attention_heads * dim, range(share.heads.start * dim, share.heads.stop * dim))
        self._keys = (config.num_key_value_heads * dim, range(share.kv_heads.start * dim, share.kv_heads.stop * dim))
        self._inner = (config.intermediate_size, share.inner)
        self._share = share
        self.slots: Slots | None = None  # if it may have adapters
        self.attention = attention_for(config, group, kernels, context)
        self.pooling_head = load_head(config, checkpoint, kernels)
        self._load()
        self.digest = checkpoint.digest.hexdigest()

    @property
    def num_caches(self) -> int:
        """A model that sees its whole input at once keeps nothing between steps, so its layers share one."""
        return self.config.num_hidden_layers if self.config.is_causal else 1

    @abstractmethod
    def forward(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        """The final hidden states of the batch's output rows."""

    def prepare(self, sequence: Sequence) -> None:  # noqa: B027
        """Give a new sequence what `forward` needs beside its tokens."""

    def sites(self) -> list[Site]:
        """Where an adapter can act."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        """Whole on rank 0 only."""
        raise NotImplementedError

    def tensors(self) -> Iterator[Tensor]:
        """Every weight, in a fixed order."""
        yield from _tensors_in([value for name, value in vars(self).items() if name != "attention"])
        yield from _tensors_in(self.attention.bias)

    @abstractmethod
    def _load(self) -> None: ...

    def _add_up(self, partial: Tensor) -> Tensor:
        if not self.group.is_alone:
            self.kernels.apply(self.group.add_up, partial)
        return partial

    def _by_outputs(self, parts: dict[str, Features], has_bias: bool) -> Linear:
        """Several layers as one, each rank with some of their outputs."""

        def read(kind: str, *rest: int) -> Tensor:
            named = parts.items()
            return torch.cat([self._checkpoint.read(f"{name}.{kind}", (n, *rest), ours) for name, (n, ours) in named])

        return read("weight", self.config.hidden_size), read("bias") if has_bias else None

    def _by_inputs(self, name: str, inputs: Features, has_bias: bool) -> Linear:
        hidden = self.config.hidden_size
        weight = self._checkpoint.read(f"{name}.weight", (hidden, inputs[0]), range(hidden), inputs[1])
        bias = self._checkpoint.read(f"{name}.bias", (hidden,)) if has_bias else None
        return weight, bias if self.group.rank == 0 else None  # the ranks' results are added up

    def _table(self, name: str) -> Tensor:
        """Our rows of a table with one for each token."""
        return self._checkpoint.read(name, (self.config.vocab_size, self.config.hidden_size), self._share.vocabulary)

    def _vector(self, name: str) -> Tensor:
        vector = self._checkpoint.read(name, (self.config.hidden_size,))
        return vector.to(self.kernels.device.torch, torch.float32, copy=True)


def attention_for(config: ModelConfig, group: Group, kernels: Kernels, context: int) -> Attention:
    """Its bias, if it has one, is yet to be filled in."""
    share, device, dim = split(config, group.size)[group.rank], kernels.device.torch, config.head_dim
    rotary = torch.empty(context, 0) if config.is_encoder else rotary_table(config, context)
    bias = torch.zeros(len(share.heads), 2 * context, device=device) if config.model_type == "mpnet" else None
    shape = (len(share.heads), len(share.kv_heads), dim)
    return Attention(*shape, dim**-0.5, config.sliding_window, rotary.to(device), config.is_causal, bias)


def _tensors_in(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, list) or is_dataclass(part):
        for item in part if isinstance(part, list) else vars(part).values():
            yield from _tensors_in(item)
