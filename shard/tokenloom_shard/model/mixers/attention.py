"""Multi-head and grouped-query attention over the paged KV cache, with or without a sliding window."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_shard.checkpoint.split import split_heads
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear, RowParallelLinear, stored_as
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.rotary import rotary_axes, rotary_table
from tokenloom_shard.model.sublayer import LayerConfig
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext, SlidingWindow


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


class AttentionMixer(Mixer):
    """Each rank holds some of the query heads, with the key/value heads that they read."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        family = config.family
        shape = self.head_shape()
        self.heads, self.kv_heads = split_heads(shape.heads, shape.kv_heads, layer.rank, layer.num_ranks)
        queries = self.heads.times(shape.head_dim)
        keys = self.kv_heads.times(shape.head_dim)

        has_bias = config.attention_bias or config.is_encoder
        modules = stored_as([layer.name(name) for name in family.names.qkv], [queries, keys, keys])
        self.qkv = ColumnParallelLinear(modules, config.hidden_size, has_bias or family.has_qkv_bias)
        self.out = RowParallelLinear(layer.name(family.names.attention_out), queries, config.hidden_size, has_bias)

        rotates = config.no_rope_layers[layer.index] and not config.is_encoder
        self._rope = config.ropes[layer.layer_type] if rotates else None
        self.attention = self._describe(shape.head_dim)

    @property
    def linears(self) -> list[Linear]:
        return [self.qkv, self.out]

    def head_shape(self) -> HeadShape:
        """Give this layer's heads over all ranks. Nothing else assumes that a model's layers agree in them."""
        config = self.layer.model
        return HeadShape(config.num_attention_heads, config.num_key_value_heads, config.head_dim)

    def cache_spec(self, kernels: Kernels, context_length: int) -> CacheSpec:
        return attention_cache_spec(self.attention, kernels, context_length, self.layer.model.is_causal)

    def mixing_cases(self) -> Iterator[cases.Case]:
        yield cases.Attend.of(self.attention, self.layer.model.is_causal)

    def load(self, loader: WeightLoader) -> None:
        head_norm = self._load_head_norm(loader) if self.attention.head_norm is not None else None
        super().load(loader)
        axes = self.attention.axes
        self.attention = replace(
            self.attention,
            rotary=self._load_rotary(loader),
            head_norm=head_norm,
            axes=None if axes is None else axes.to(loader.kernels.device.torch),
        )

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        if self.attention.head_norm is not None:
            yield self.attention.head_norm

    def mix(self, x: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        x = self.qkv.forward(x, context)
        return context.kernels.attend(x, cache, context.batch, self.attention)

    def project(self, mixed: Tensor, context: ForwardContext) -> Tensor:
        return self.out.forward(mixed, context)

    def _describe(self, head_dim: int) -> Attention:
        """Give what the kernels are told, with empty tensors in place of those that `load` fills in."""
        config = self.layer.model
        rope = self._rope
        return Attention(
            heads=self.heads.size,
            kv_heads=self.kv_heads.size,
            head_dim=head_dim,
            scale=config.attention_multiplier or (config.query_pre_attn_scalar or head_dim) ** -0.5,
            window=config.sliding_window if self.layer.layer_type == "sliding_attention" else 0,
            rotary=torch.empty(0, rope.rotated_dims(head_dim) if rope else 0),
            cap=config.attn_logit_softcapping,
            head_norm=torch.empty(0, head_dim) if config.family.has_head_norm else None,
            epsilon=config.rms_norm_eps,
            axes=rotary_axes(rope) if rope else None,
        )

    def _load_head_norm(self, loader: WeightLoader) -> Tensor:
        names = self.layer.model.family.names.head_norms
        return torch.stack([loader.gains(self.layer.name(name), self.attention.head_dim) for name in names])

    def _load_rotary(self, loader: WeightLoader) -> Tensor:
        rope = self._rope
        if rope is None:  # the kernels still take the context from the table's length
            return loader.shared("no rotary", lambda: torch.empty(loader.context_length, 0))
        head_dim = self.attention.head_dim
        most_positions = self.layer.model.max_position_embeddings
        key = ("rotary", self.layer.layer_type, head_dim)
        return loader.shared(key, lambda: rotary_table(rope, head_dim, most_positions, loader.context_length))


def attention_cache_spec(
    attention: Attention, kernels: Kernels, context_length: int, is_causal: bool = True
) -> CacheSpec:
    """Only a causal layer can give pages back, and only if a sequence can outgrow its window."""
    page_shape = kernels.page_shape(attention)
    if is_causal and 0 < attention.window < context_length:
        return CacheSpec(SlidingWindow(attention.window), page_shape)
    return CacheSpec(FullContext(), page_shape)
