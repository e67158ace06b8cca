"""Multi-head and grouped-query attention over the paged KV cache, with or without a sliding window."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.mechanisms.attention import LayerHeads
from tokenloom_shard.checkpoint.split import split_heads
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention, Projections
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear, RowParallelLinear, stored_as
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.rotary import rotary_axes
from tokenloom_shard.model.split_norm import NormPart, SplitRmsNorm
from tokenloom_shard.model.sublayer import LayerConfig
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext, LayerSpec, SharedCache, SlidingWindow

SINKS = "self_attn.sinks"


class HeadShape(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int


class AttentionMixer(Mixer):
    """Each rank holds some of the query heads, with the key/value heads that they read."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        style = config.family.attention
        names = config.family.names
        shape = self.head_shape()
        self.heads, self.kv_heads = split_heads(shape.heads, shape.kv_heads, layer.rank, layer.num_ranks)
        self._cache_owner = self._find_cache_owner()
        rotates = config.no_rope_layers[layer.index] and not config.is_encoder
        self._rope = config.ropes[layer.layer_type] if rotates else None
        has_norm = style.has_head_norm if config.use_qk_norm is None else config.use_qk_norm
        self.attention = self._describe(shape.head_dim, has_head_norm=has_norm and not style.norms_all_heads)
        self._all_heads_norm = self._describe_all_heads_norm() if has_norm and style.norms_all_heads else None

        queries = self.heads.times(self.attention.query_step)
        keys = self.kv_heads.times(shape.head_dim)
        count = len(self.attention.projections)
        modules = stored_as([layer.name(name) for name in names.qkv[:count]], [queries, keys, keys][:count])
        has_bias = config.attention_bias or config.is_encoder
        self.qkv = ColumnParallelLinear(modules, config.hidden_size, has_bias or style.has_qkv_bias)
        self.out = RowParallelLinear(
            layer.name(names.attention_out),
            self.heads.times(shape.head_dim),
            config.hidden_size,
            has_bias and style.biases_output,
        )

    @property
    def linears(self) -> list[Linear]:
        return [self.qkv, self.out]

    def head_shape(self) -> HeadShape:
        """Give this layer's heads over all ranks. Nothing else assumes that a model's layers agree in them."""
        config = self.layer.model
        own = config.per_layer_config.get(self.layer.index, LayerHeads())
        kv_heads = own.num_key_value_heads or config.num_key_value_heads
        if config.num_attention_heads % kv_heads:
            raise StartupError(
                f"Layer {self.layer.index} has {kv_heads} key/value heads, "
                f"which do not divide its {config.num_attention_heads} heads"
            )
        return HeadShape(config.num_attention_heads, kv_heads, own.head_dim or config.head_dim)

    def cache_spec(self, kernels: Kernels, context_length: int) -> LayerSpec:
        if self._cache_owner is not None:
            return SharedCache(self._cache_owner)
        return attention_cache_spec(self.attention, kernels, context_length, self.layer.model.is_causal)

    def mixing_cases(self) -> Iterator[cases.Case]:
        yield cases.Attend.of(self.attention, self.layer.model.is_causal)
        if self._all_heads_norm:
            yield self._all_heads_norm.case()

    def load(self, loader: WeightLoader) -> None:
        attention = self.attention
        head_norm = None if attention.head_norm is None else self._load_head_norm(loader)
        if self._all_heads_norm:
            self._all_heads_norm.load(self._read_all_heads_gains(loader))
        super().load(loader)
        self.attention = replace(
            attention,
            rotary=self._load_rotary(loader),
            head_norm=head_norm,
            axes=None if attention.axes is None else attention.axes.to(loader.kernels.device.torch),
            query_scales=None if attention.query_scales is None else loader.query_scales(self.layer.layer_type),
            sinks=None if attention.sinks is None else self._load_sinks(loader),
        )

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield from (tensor for tensor in (self.attention.head_norm, self.attention.sinks) if tensor is not None)
        if self._all_heads_norm:
            yield self._all_heads_norm.gains

    def mix(self, x: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        x = self.qkv.forward(x, context)
        if self._all_heads_norm:
            x = self._all_heads_norm.forward(x, context)
        return context.kernels.attend(x, cache, context.batch, self.attention)

    def project(self, mixed: Tensor, context: ForwardContext) -> Tensor:
        return self.out.forward(mixed, context)

    def _find_cache_owner(self) -> int | None:
        """Give the layer whose keys and values this one reads, or None if it has its own."""
        config = self.layer.model
        index = self.layer.index
        num_owners = config.num_hidden_layers - config.num_kv_shared_layers
        if not config.num_kv_shared_layers or index < num_owners:
            return None
        owners = [owner for owner in range(num_owners) if config.layer_types[owner] == self.layer.layer_type]
        if not owners or config.per_layer_config.get(owners[-1]) != config.per_layer_config.get(index):
            raise StartupError(f"num_kv_shared_layers leaves layer {index} no layer like it whose cache it could read")
        return owners[-1]

    def _describe(self, head_dim: int, has_head_norm: bool) -> Attention:
        """Give what the kernels are told, with empty tensors in place of those that `load` fills in."""
        config = self.layer.model
        style = config.family.attention
        rope = self._rope
        has_window = self.layer.layer_type == "sliding_attention"
        scales_queries = style.scales_queries and rope is not None and rope.llama_4_scaling_beta != 0
        projections: Projections = "qkv"
        if self._cache_owner is not None:
            projections = "q"
        elif config.attention_k_eq_v and not has_window:
            projections = "qk"
        return Attention(
            heads=self.heads.size,
            kv_heads=self.kv_heads.size,
            head_dim=head_dim,
            scale=config.attention_multiplier or (config.query_pre_attn_scalar or head_dim) ** -0.5,
            window=config.sliding_window if has_window else 0,
            rotary=torch.empty(0, rope.rotated_dims(head_dim) if rope else 0),
            cap=config.attn_logit_softcapping,
            head_norm=torch.empty(0, head_dim) if has_head_norm else None,
            epsilon=config.rms_norm_eps,
            axes=rotary_axes(rope, head_dim) if rope else None,
            pairs_span_head=rope is not None and rope.rope_type == "proportional",
            query_scales=torch.empty(0) if scales_queries else None,
            projections=projections,
            norms_values=style.norms_values,
            sinks=torch.empty(0) if style.has_sinks else None,
            is_gated=style.has_output_gate,
            is_strictly_causal=style.has_causal_full_layers and not has_window,
            cache_dtype=config.kv_cache_dtype,
        )

    def _describe_all_heads_norm(self) -> SplitRmsNorm:
        attention = self.attention
        assert attention.projections == "qkv" and not attention.is_gated
        num_ranks = self.layer.num_ranks
        splits = [split_heads(self.heads.total, self.kv_heads.total, rank, num_ranks) for rank in range(num_ranks)]
        key_holders = sum(kv_heads == self.kv_heads for _, kv_heads in splits)
        queries = NormPart(range(attention.keys_start), self.heads.total * attention.head_dim)
        key_columns = range(attention.keys_start, attention.values_start)
        keys = NormPart(key_columns, self.kv_heads.total * attention.head_dim, key_holders)
        return SplitRmsNorm([queries, keys], attention.epsilon, spans_ranks=num_ranks > 1)

    def _read_all_heads_gains(self, loader: WeightLoader) -> Tensor:
        gains = []
        for name, heads in zip(self.layer.model.family.names.head_norms, (self.heads, self.kv_heads), strict=True):
            columns = heads.times(self.attention.head_dim)
            ours = columns.only_range
            gains.append(loader.gains(self.layer.name(name), columns.total)[ours.start : ours.stop])
        return torch.cat(gains)

    def _load_head_norm(self, loader: WeightLoader) -> Tensor:
        query_norm, key_norm = self.layer.model.family.names.head_norms
        names = [query_norm, key_norm] if self._cache_owner is None else [query_norm]
        return torch.stack([loader.gains(self.layer.name(name), self.attention.head_dim) for name in names])

    def _load_sinks(self, loader: WeightLoader) -> Tensor:
        ours = self.heads.only_range
        return loader.vector(self.layer.name(SINKS), self.heads.total)[ours.start : ours.stop].clone()

    def _load_rotary(self, loader: WeightLoader) -> Tensor:
        if self._rope is None:  # the kernels still take the context from the table's length
            return loader.shared("no rotary", lambda _: torch.empty(loader.context_length, 0))
        return loader.rotary_table(self.layer.layer_type, self.attention.head_dim)


def attention_cache_spec(
    attention: Attention, kernels: Kernels, context_length: int, is_causal: bool = True
) -> CacheSpec:
    """Only a causal layer can give pages back, and only if a sequence can outgrow its window."""
    page_shape = kernels.page_shape(attention)
    if is_causal and 0 < attention.window < context_length:
        return CacheSpec(SlidingWindow(attention.window), page_shape)
    return CacheSpec(FullContext(), page_shape)
