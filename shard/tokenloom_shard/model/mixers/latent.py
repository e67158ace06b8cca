"""DeepSeek's multi-head latent attention, which caches only a latent and a rotary key for each token.

As it is trained, one matmul expands each latent into every head's key and value. Here that matmul is absorbed: its part
for the keys multiplies the queries instead, and its part for the values multiplies the weighted sums of the latents.
Prompts take this form too. Expanding would cost them less, but rounds differently from decoding.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_shard.adapters.site import Site
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.checkpoint.rope import Rope
from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.latent import AttendLatents, MultiplyHeads
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.operands.latent import HeadWeights, LatentAttention
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear, RowParallelLinear
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.sublayer import LayerConfig
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext


class HeadLinear(Linear):
    """Some rows of each head of a stored layer, by which each head's own input is multiplied. It is never quantised."""

    weight: HeadWeights

    def __init__(
        self,
        module: str,
        heads: RankSlice,
        rows: range,
        head_rows: int,
        num_inputs: int,
        *,
        x_width: int,
        is_transposed: bool,
    ) -> None:
        """It holds `rows` of each head's `head_rows`. A head reads the first of its `x_width` columns of the input."""
        ranges = (range(head * head_rows + rows.start, head * head_rows + rows.stop) for head in heads.only_range)
        outputs = RankSlice(heads.total * head_rows, tuple(ranges))
        site = Site({module: outputs}, RankSlice.whole(num_inputs), is_transposed=is_transposed)
        super().__init__(site, has_bias=False)
        self._heads = heads
        self._rows = rows
        self._x_width = x_width

    def num_bytes(self, checkpoint: Checkpoint, dtype: torch.dtype) -> float:
        return self.num_parameters * dtype.itemsize

    def load(self, loader: WeightLoader) -> None:
        ((module, outputs),) = self.site.modules.items()
        head_rows = outputs.total // self._heads.total
        shape = (outputs.total, self.site.inputs.total)
        ours = loader.checkpoint.read(f"{module}.weight", shape, self._heads.times(head_rows).only_range)
        matrices = ours.unflatten(0, (-1, head_rows))[:, self._rows.start : self._rows.stop]
        self.weight = loader.kernels.pack_heads(matrices, self.site.is_transposed)

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        return context.kernels.multiply_heads(x, self.weight, context.low_rank(self.site))

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        case = MultiplyHeads(self.weight.outputs, self.weight.inputs, self._x_width, self.site.is_transposed)
        yield case
        if has_adapters:
            yield replace(case, has_adapters=True)


class LatentAttentionMixer(Mixer):
    """Each rank holds some of the heads. All heads read every latent, so every rank computes and caches them all."""

    query_gains: Tensor | None = None  # once loaded, if the queries are made from a latent of their own

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        style = config.family.latent
        heads = layer.split(config.num_attention_heads)
        latent_dim = config.kv_lora_rank
        plain_dim = config.qk_nope_head_dim
        query_dim = plain_dim + config.head_dim

        # One matmul gives the token's entry in the cache, and then the latent of its queries.
        down = {layer.name(style.kv_down): RankSlice.whole(latent_dim + config.head_dim)}
        if config.q_lora_rank:
            down[layer.name(style.query_down)] = RankSlice.whole(config.q_lora_rank)
        self.down = ColumnParallelLinear(down, config.hidden_size, config.attention_bias)
        queries = layer.name(style.query_up if config.q_lora_rank else style.query)
        self.queries = ColumnParallelLinear({queries: heads.times(query_dim)}, config.q_lora_rank or config.hidden_size)

        up = layer.name(style.kv_up)
        head_rows = plain_dim + config.v_head_dim
        key_rows = range(plain_dim)
        value_rows = range(plain_dim, head_rows)
        self.keys = HeadLinear(up, heads, key_rows, head_rows, latent_dim, x_width=query_dim, is_transposed=True)
        self.values = HeadLinear(up, heads, value_rows, head_rows, latent_dim, x_width=latent_dim, is_transposed=False)
        out = layer.name(config.family.names.attention_out)
        self.out = RowParallelLinear(out, heads.times(config.v_head_dim), config.hidden_size, config.attention_bias)

        self._rope = config.ropes[layer.layer_type]
        self.attention = self._describe(heads.size)

    @property
    def linears(self) -> list[Linear]:
        return [self.down, self.queries, self.keys, self.values, self.out]

    def cache_spec(self, kernels: Kernels, context_length: int) -> CacheSpec:
        return CacheSpec(FullContext(), kernels.latent_page_shape(self.attention))

    def mixing_cases(self) -> Iterator[cases.Case]:
        attention = self.attention
        yield AttendLatents(
            heads=attention.heads,
            latent_dim=attention.latent_dim,
            rotary_dim=attention.rotary_dim,
            plain_dim=attention.plain_dim,
            row_width=attention.multi_query.head_dim + self.layer.model.q_lora_rank,
            is_interleaved=attention.is_interleaved,
            has_query_scales=attention.multi_query.query_scales is not None,
            cache_dtype=attention.multi_query.cache_dtype,
        )

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        yield from super().kernel_cases(has_adapters)
        if width := self.layer.model.q_lora_rank:
            yield cases.Norm(width, "post")

    def load(self, loader: WeightLoader) -> None:
        super().load(loader)
        config = self.layer.model
        style = config.family.latent
        if config.q_lora_rank:
            self.query_gains = loader.gains(self.layer.name(style.query_norm), config.q_lora_rank)
        self.attention = replace(
            self.attention,
            multi_query=self._with_position_tables(loader),
            gains=loader.gains(self.layer.name(style.kv_norm), config.kv_lora_rank),
        )

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        yield self.attention.gains
        if self.query_gains is not None:
            yield self.query_gains

    def mix(self, x: Tensor, cache: LayerCache, context: ForwardContext) -> Tensor:
        kernels = context.kernels
        multi_query = self.attention.multi_query
        entries = self.down.forward(x, context)
        if self.query_gains is not None:
            x = kernels.norm(entries[:, multi_query.head_dim :], None, self.query_gains, multi_query.epsilon)
        queries = self.queries.forward(x, context)
        x = self.keys.forward(queries, context)
        x = kernels.attend_latents(x, queries, entries, cache, context.batch, self.attention)
        return self.values.forward(x, context)

    def project(self, mixed: Tensor, context: ForwardContext) -> Tensor:
        return self.out.forward(mixed, context)

    def _describe(self, num_heads: int) -> LatentAttention:
        """Give what the kernels are told, with empty tensors in place of those that `load` fills in."""
        config = self.layer.model
        multi_query = Attention(
            heads=num_heads,
            kv_heads=1,
            head_dim=config.kv_lora_rank + config.head_dim,
            scale=(config.qk_nope_head_dim + config.head_dim) ** -0.5 * _yarn_score_gain(self._rope),
            window=0,
            rotary=torch.empty(0, config.head_dim),
            epsilon=config.family.latent.norm_epsilon,
            query_scales=torch.empty(0) if self._rope.llama_4_scaling_beta else None,
            cache_dtype=config.kv_cache_dtype,
        )
        return LatentAttention(multi_query, torch.empty(0), config.qk_nope_head_dim, config.rope_interleave)

    def _with_position_tables(self, loader: WeightLoader) -> Attention:
        layer_type = self.layer.layer_type
        multi_query = self.attention.multi_query
        return replace(
            multi_query,
            rotary=loader.rotary_table(layer_type, self.layer.model.head_dim),
            query_scales=None if multi_query.query_scales is None else loader.query_scales(layer_type),
        )


def _yarn_score_gain(rope: Rope) -> float:
    """The rotary table can scale only the rotated dimensions, so DeepSeek puts `mscale_all_dim` on the whole score."""
    if rope.rope_type == "default" or not rope.factor:
        return 1
    return (1 + 0.1 * rope.mscale_all_dim * math.log(max(1, rope.factor))) ** 2
