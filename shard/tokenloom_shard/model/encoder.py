"""The one encoder, which runs BERT and its relatives."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.layer import Layer
from tokenloom_shard.model.layouts import encoder_layout
from tokenloom_shard.model.loader import WeightLoader, tensors_of
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.mlps.base import Mlp
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.scheduler.transcript import PromptLayout

MAX_SEGMENTS = 2  # an input is a text or a pair of texts


@dataclass(frozen=True)
class EncoderLayer:
    """A mixer and an MLP, each followed by a layer norm of the residual stream: its gains, and then its biases."""

    mixer: Mixer
    mixer_norm: Tensor
    mlp: Mlp
    mlp_norm: Tensor


class Encoder(NativeNetwork):
    """A stack of post-norm layers over learned position embeddings. It reads each input whole, in one step."""

    layers: list[EncoderLayer]
    embedding: Weight
    position_embedding: Weight  # a row for each segment and position, which is the sum of the two's embeddings
    first_norm: Tensor

    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        """Each layer norm updates `residual` in place, and also gives it in the type that a matmul reads."""
        kernels = self.kernels
        epsilon = self.config.layer_norm_eps
        context = ForwardContext.for_tokens(kernels, self.group, batch)
        (cache,) = caches
        residual = context.all_reduce(kernels.embed(batch.token_ids, self.embedding, self.blueprint.vocabulary.start))
        x = kernels.embed(batch.position_ids, self.position_embedding, 0).to(kernels.activation_dtype)
        x = kernels.layer_norm(residual, x, self.first_norm, epsilon)

        for layer in self.layers:
            x = layer.mixer.mix(x, cache, context)
            if layer is self.layers[-1]:  # a classifier, for one, needs only the first token's state
                residual = kernels.take_rows(residual, batch.output_rows)
                x = kernels.take_rows(x, batch.output_rows)
                context = context.for_outputs()
            x = context.all_reduce(layer.mixer.project(x, context))
            x = kernels.layer_norm(residual, x, layer.mixer_norm, epsilon)

            x = context.all_reduce(layer.mlp.forward(x, context))
            x = kernels.layer_norm(residual, x, layer.mlp_norm, epsilon)
        return residual

    def lay_out(self, request: pb.Sequence, max_new_tokens: int) -> PromptLayout:
        return encoder_layout(request, self.config)

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        yield cases.Embed(cases.WeightShape.of(self.embedding))
        yield cases.Embed(cases.WeightShape.of(self.position_embedding))
        yield cases.Norm(self.config.hidden_size, "layer")
        yield from super().kernel_cases(has_adapters=False)

    def tensors(self) -> Iterator[Tensor]:
        yield from super().tensors()
        for layer in self.layers:
            yield layer.mixer_norm
            yield layer.mlp_norm
        yield self.first_norm
        yield from tensors_of(self.embedding)
        yield from tensors_of(self.position_embedding)

    def _load(self, loader: WeightLoader) -> None:
        self.layers = loader.each(self._load_layer, self.blueprint.layers)
        self.embedding = loader.table(self._our_rows("embeddings.word_embeddings.weight"))
        self.first_norm = self._load_norm("embeddings.LayerNorm", loader)
        self.position_embedding = self._load_position_embedding(loader.checkpoint)
        loader.check_all_read(_may_stay_unread)

    def _load_layer(self, layer: Layer, loader: WeightLoader) -> EncoderLayer:
        names = self.config.family.names
        mixer = layer.mixer
        mlp = layer.mlp
        assert mixer and mlp and names.mixer_norm and names.mlp_norm
        mixer.load(loader)
        mixer_norm = self._load_norm(mixer.layer.name(names.mixer_norm), loader)
        mlp.load(loader)
        mlp_norm = self._load_norm(mlp.layer.name(names.mlp_norm), loader)
        return EncoderLayer(mixer, mixer_norm, mlp, mlp_norm)

    def _load_norm(self, name: str, loader: WeightLoader) -> Tensor:
        gains = loader.vector(f"{name}.weight", self.config.hidden_size)
        biases = loader.vector(f"{name}.bias", self.config.hidden_size)
        return torch.stack([gains, biases])

    def _load_position_embedding(self, checkpoint: Checkpoint) -> Weight:
        config = self.config
        width = config.hidden_size
        table = checkpoint.read("embeddings.position_embeddings.weight", (config.max_position_embeddings, width))
        table = table.float()
        if config.type_vocab_size:
            segments = checkpoint.read("embeddings.token_type_embeddings.weight", (config.type_vocab_size, width))
            table = table + segments[:MAX_SEGMENTS, None]  # [segments, positions, hidden]
        return self.kernels.pack(table.reshape(-1, width))


def _may_stay_unread(name: str) -> bool:
    is_other_head = not name.startswith(("embeddings.", "encoder.", "transformer."))
    is_buffer_of_ids = name.endswith("_ids")
    return is_other_head or is_buffer_of_ids
