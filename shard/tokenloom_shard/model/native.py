"""What our decoder and encoder share: a rank's part of the weights, and how ranks add up their results."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint, Piece
from tokenloom_shard.checkpoint.split import split
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.hardware.ranks import Group
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import Batch, BatchBuffer
from tokenloom_shard.kernels.codes import Coded
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Attention, Features, Kernels, Weight
from tokenloom_shard.model.caching import attention_cache_spec
from tokenloom_shard.model.head import load_head
from tokenloom_shard.model.network import Network
from tokenloom_shard.model.rotary import rotary_table
from tokenloom_shard.scheduler.cache_specs import CacheSpec

Linear = tuple[Tensor | Coded, Tensor | None]  # weight and bias


class NativeNetwork(Network):
    """Written against the kernels' interface. Each rank runs it on its own share of the weights."""

    impl = "tokenloom"
    config: ModelConfig

    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, group: Group, context: int):
        self.config, self.kernels, self.group, self.context = config, kernels, group, context
        self._checkpoint, self.bits = checkpoint, checkpoint.bits
        share, dim = split(config, group.size)[group.rank], config.head_dim
        self._queries = (config.num_attention_heads * dim, range(share.heads.start * dim, share.heads.stop * dim))
        self._keys = (config.num_key_value_heads * dim, range(share.kv_heads.start * dim, share.kv_heads.stop * dim))
        self._inner = (config.intermediate_size, share.inner)
        self._share = share
        self._by_layer = attentions_for(config, group, kernels.device, context)
        self.cache_specs = cache_specs_for(config, self._by_layer, kernels, context)
        self.pooling_head = load_head(config, checkpoint, kernels)
        self._load()
        self.digest = checkpoint.digest.hexdigest()

    def compile(self, buffer: BatchBuffer, caches: list[LayerCache]) -> Callable[[], Tensor]:
        return self.kernels.compile(lambda batch: self.forward(batch, caches), buffer)

    @abstractmethod
    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """The final hidden states of the batch's output rows."""

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        """Give every use of a kernel that this rank's steps can make, for the start-up check."""
        for layer in self.pooling_head:
            yield cases.Matmul(cases.WeightShape.of(layer.weight), "logits")
        for attention in self._by_layer:
            yield cases.Attend.of(attention, self.config.is_causal)
        if self.group.size > 2:  # two ranks leave their sum to the library
            yield cases.RankSum(self.group.size, self.config.hidden_size, is_float32=True)
            yield cases.RankSum(self.group.size, self.config.hidden_size, is_float32=False)

    def tensors(self) -> Iterator[Tensor]:
        """Every weight, in a fixed order."""
        yield from _tensors_in(list(vars(self).values()))

    @abstractmethod
    def _load(self) -> None: ...

    def _add_up(self, partial: Tensor) -> Tensor:
        if not self.group.is_alone:
            self.kernels.apply(lambda x: self.group.add_up(x, self.kernels.add_in_order), partial)
        return partial

    def _by_outputs(self, parts: dict[str, Features], has_bias: bool, may_repack: bool = True) -> Linear:
        """Several layers as one, each rank with some of their outputs."""
        hidden, checkpoint = self.config.hidden_size, self._checkpoint
        ours = [(name, count, rows) for name, (count, *ranges) in parts.items() for rows in ranges]
        pieces = [(f"{name}.weight", (count, hidden), rows, range(hidden)) for name, count, rows in ours]
        biases = [checkpoint.read(f"{name}.bias", (count,), rows) for name, count, rows in ours if has_bias]
        return checkpoint.read_linear(pieces, may_repack), torch.cat(biases) if biases else None

    def _by_inputs(self, name: str, inputs: tuple[int, range], has_bias: bool, may_repack: bool = True) -> Linear:
        hidden = self.config.hidden_size
        piece = (f"{name}.weight", (hidden, inputs[0]), range(hidden), inputs[1])
        weight = self._checkpoint.read_linear([piece], may_repack)
        bias = self._checkpoint.read(f"{name}.bias", (hidden,)) if has_bias else None
        return weight, bias if self.group.rank == 0 else None  # the ranks' results are added up

    def _table(self, name: str) -> Piece:
        """Our rows of a table with one for each token."""
        hidden = self.config.hidden_size
        return name, (self.config.vocab_size, hidden), self._share.vocabulary, range(hidden)

    def _embedding(self, name: str) -> Weight:
        """Never repacked, which could change the order of its columns."""
        return self.kernels.pack(self._checkpoint.read_linear([self._table(name)], may_repack=False))

    def _vector(self, name: str, size: int = 0) -> Tensor:
        vector = self._checkpoint.read(name, (size or self.config.hidden_size,))
        return vector.to(self.kernels.device.torch, torch.float32, copy=True)


def attentions_for(config: ModelConfig, group: Group, device: Device, context: int) -> list[Attention]:
    """For each layer. Layers of one kind share theirs. A bias or a norm is yet to be filled in."""
    share, dim, count = split(config, group.size)[group.rank], config.head_dim, config.num_hidden_layers
    shape = (len(share.heads), len(share.kv_heads), dim)
    scale = config.attention_multiplier or (config.query_pre_attn_scalar or dim) ** -0.5
    bias = torch.zeros(len(share.heads), 2 * context, device=device.torch) if config.model_type == "mpnet" else None
    head_norm = torch.ones(2, dim, device=device.torch) if config.family.has_head_norm else None
    kinds, made = list(zip(config.layer_types[:count], config.no_rope_layers, strict=False)), {}
    for kind, rotates in set(kinds):
        rope, window = config.ropes[kind], config.sliding_window * (kind == "sliding_attention")
        rotary = rotary_table(config, rope, context) if rotates and not config.is_encoder else torch.empty(context, 0)
        axes = [index % 3 for index, pairs in enumerate(rope.mrope_section) for _ in range(pairs)]
        made[kind, rotates] = Attention(
            *shape,
            scale,
            window,
            rotary.to(device.torch),
            bias,
            config.attn_logit_softcapping,
            head_norm,
            config.rms_norm_eps,
            torch.tensor(axes, dtype=torch.int32, device=device.torch) if axes and rotates else None,
        )
    return [made[kind] for kind in kinds]


def cache_specs_for(
    config: ModelConfig, attentions: list[Attention], kernels: Kernels, context: int
) -> list[CacheSpec]:
    """A model that sees its whole input at once keeps nothing between steps, so its layers share one cache."""
    specs = [attention_cache_spec(attention, kernels, context, config.is_causal) for attention in attentions]
    return specs if config.is_causal else specs[:1]


def _tensors_in(part: Any) -> Iterator[Tensor]:
    if isinstance(part, Tensor):
        yield part
    elif isinstance(part, Attention):
        yield from _tensors_in([part.bias, part.head_norm])
    elif isinstance(part, list) or is_dataclass(part):
        for item in part if isinstance(part, list) else vars(part).values():
            yield from _tensors_in(item)
