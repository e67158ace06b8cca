"""Runs a decoder's layers on the residual stream, with the norms that lie between them."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.cases.rows import Add
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.layer import Layer
from tokenloom_shard.model.loader import WeightLoader
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.mlps.base import Mlp


@dataclass(frozen=True)
class Block:
    """A sublayer, with the gains of the RMS norms of its input and of its output, where its family has them."""

    norm: Tensor | None
    sublayer: Mixer | Mlp
    post_norm: Tensor | None


@dataclass(frozen=True)
class LoadedLayer:
    blocks: list[Block]
    scalar: Tensor | None  # multiplies the residual stream after the last block


class Stack:
    """Loads some layers and the norm that follows them. It does not know which kinds of mixer and MLP exist."""

    def __init__(self, layers: list[Layer], final_norm: str, loader: WeightLoader) -> None:
        self._config = layers[0].config.model
        self._layers = loader.each(_load_layer, layers)
        self.final_norm = loader.gains(final_norm, self._config.hidden_size)
        self._blocks = [block for layer in self._layers for block in layer.blocks]
        self._narrowing_block = self._find_narrowing_block()

    def forward(
        self,
        residual: Tensor,
        update: Tensor | None,
        caches: list[LayerCache],
        context: ForwardContext,
        before_final_norm: bool = False,
    ) -> Tensor:
        """Give the final states of the batch's output rows. The stream starts as `residual` plus `update`.

        Each update joins the residual stream within the next norm, which saves a kernel. `x` is reused for every
        activation, because the C kernels hand a buffer on as soon as no variable holds it.
        """
        config = self._config
        kernels = context.kernels
        batch = context.batch
        next_caches = itertools.cycle(caches)  # one cache serves all, if the model is not causal
        x = update
        scale = config.embedding_multiplier

        for index, layer in enumerate(self._layers):
            for block in layer.blocks:
                x = self._join(residual, x, scale, block.norm, context)
                if isinstance(block.sublayer, Mixer):
                    x = block.sublayer.mix(x, next(next_caches), context)
                    if block is self._narrowing_block:
                        residual = kernels.take_rows(residual, batch.output_rows)
                        x = kernels.take_rows(x, batch.output_rows)
                        context = context.for_outputs()
                    x = block.sublayer.project(x, context)
                else:
                    x = block.sublayer.forward(x, context)
                x = self._finish_update(x, block, context)
                scale = config.residual_multiplier

            if layer.scalar is not None or index < config.num_deepstack_layers:
                assert x is not None  # every layer has a block
                kernels.add(residual, x, scale, layer.scalar)
                x = self._deepstack_features(index, batch.embeddings)
                scale = 1

        x = self._join(residual, x, scale, self.final_norm, context)
        states = residual if before_final_norm else x
        return states if self._narrowing_block else kernels.take_rows(states, batch.output_rows)

    def kernel_cases(self) -> Iterator[cases.Case]:
        """Give the uses of kernels between the sublayers."""
        width = self._config.hidden_size
        yield cases.Norm(width, "first")
        yield cases.Norm(width)
        if any(block.post_norm is not None for block in self._blocks):
            yield cases.Norm(width, "post")
        if self._blocks[0].norm is None:
            yield Add(width, "first")
        if any(block.norm is None for block in self._blocks) or self._config.num_deepstack_layers:
            yield Add(width, "residual")
        if self._layers[0].scalar is not None:
            yield Add(width, "residual", has_factor=True)
            yield cases.Norm(width, "alone")

    def tensors(self) -> Iterator[Tensor]:
        """Give what it loaded beside the sublayers."""
        for block in self._blocks:
            yield from (gains for gains in (block.norm, block.post_norm) if gains is not None)
        yield from (layer.scalar for layer in self._layers if layer.scalar is not None)
        yield self.final_norm

    def _find_narrowing_block(self) -> Block | None:
        """Give the block within which all but the output rows are dropped, or None if all must run to the end.

        That is the last mixer's, since the caches then hold all that later tokens need. But per-layer embeddings and
        deepstack features have a row for every token, so no row can be dropped while one of them is still to be added.
        """
        mixing = [
            (index, block)
            for index, layer in enumerate(self._layers)
            for block in layer.blocks
            if isinstance(block.sublayer, Mixer)
        ]
        if not mixing or self._config.hidden_size_per_layer_input:
            return None
        index, block = mixing[-1]
        return block if index >= self._config.num_deepstack_layers else None

    def _join(
        self, residual: Tensor, update: Tensor | None, scale: float, norm: Tensor | None, context: ForwardContext
    ) -> Tensor:
        """Add the update to the residual stream, and give what the next sublayer reads."""
        if norm is not None:
            return context.kernels.norm(residual, update, norm, self._config.rms_norm_eps, scale)
        assert update is not None
        return context.kernels.add(residual, update, scale)

    def _finish_update(self, x: Tensor, block: Block, context: ForwardContext) -> Tensor:
        """Turn what a sublayer gave on this rank into the update of the residual stream."""
        if not block.sublayer.gives_sum:
            x = context.all_reduce(x)
        if block.post_norm is None:
            return x
        return context.kernels.norm(x, None, block.post_norm, self._config.rms_norm_eps)

    def _deepstack_features(self, layer: int, embeddings: Tensor) -> Tensor | None:
        """Give what an image's tokens gain after a layer. Their embeddings have a part for each such layer."""
        if layer >= self._config.num_deepstack_layers:
            return None
        width = self._config.hidden_size
        return embeddings[:, (layer + 1) * width : (layer + 2) * width]


def _load_layer(layer: Layer, loader: WeightLoader) -> LoadedLayer:
    config = layer.config
    names = config.model.family.names

    def gains(norm: str | None) -> Tensor | None:
        return loader.gains(config.name(norm), config.model.hidden_size) if norm else None

    blocks = []
    for sublayer, norm, post_norm in [
        (layer.mixer, names.mixer_norm, names.mixer_post_norm),
        (layer.mlp, names.mlp_norm, names.mlp_post_norm),
        (layer.per_layer_input, None, "post_per_layer_input_norm"),
    ]:
        if sublayer:
            blocks.append(Block(None if sublayer.norms_its_input else gains(norm), sublayer, gains(post_norm)))
    for block in blocks:
        block.sublayer.load(loader)
    scalar = loader.vector(config.name(names.layer_scalar), 1) if names.layer_scalar else None
    return LoadedLayer(blocks, scalar)
