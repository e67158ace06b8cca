"""BERT and its relatives, which differ in how they count positions and in the names of their tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.reference import Weight
from tokenloom_shard.model.native import NativeNetwork
from tokenloom_shard.scheduler.sequence import Sequence

BUCKETS, FARTHEST = 32, 128  # of MPNet's relative positions


class Names(NamedTuple):
    layers: str = "encoder.layer"
    qkv: str = "attention.self.query attention.self.key attention.self.value"
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"


NAMES = {
    "mpnet": Names(
        qkv="attention.attn.q attention.attn.k attention.attn.v",
        out="attention.attn.o",
        attention_norm="attention.LayerNorm",
    ),
    "distilbert": Names(
        "transformer.layer",
        "attention.q_lin attention.k_lin attention.v_lin",
        "attention.out_lin",
        "sa_layer_norm",
        "ffn.lin1",
        "ffn.lin2",
        "output_layer_norm",
    ),
}


@dataclass(frozen=True)
class Layer:
    qkv: Weight
    out: Weight
    attention_norm: Tensor
    up: Weight
    down: Weight
    mlp_norm: Tensor


class Encoder(NativeNetwork):
    def forward(self, batch: Batch, caches: list[LayerCache]) -> Tensor:
        k, epsilon = self.kernels, self.config.layer_norm_eps
        x = self._add_up(k.embed(batch.token_ids, self.embedding, self._share.vocabulary.start))
        normed = k.layer_norm(
            x, k.embed(batch.position_ids, self.places, 0).to(k.activation_dtype), self.first_norm, epsilon
        )
        for layer in self.layers:
            attended = k.attend(k.linear(normed, layer.qkv), caches[0], batch, self._by_layer[0])
            if layer is self.layers[-1]:  # a classifier needs only the first token's
                x, attended = k.take_rows(x, batch.output_rows), k.take_rows(attended, batch.output_rows)
            normed = k.layer_norm(x, self._add_up(k.linear(attended, layer.out)), layer.attention_norm, epsilon)
            update = self._add_up(k.linear(k.gelu(normed, layer.up), layer.down))
            normed = k.layer_norm(x, update, layer.mlp_norm, epsilon)
        return x

    def prepare(self, sequence: Sequence) -> None:
        config, places = self.config, np.arange(len(sequence.tokens))
        if config.first_position:  # padding has a position of its own, also in the middle of a text
            is_counted = np.array(sequence.tokens) != config.first_position - 1
            places = is_counted.cumsum() * is_counted + config.first_position - 1
        if config.type_vocab_size > 1 and sequence.request.pooling.second_segment:
            places[sequence.request.pooling.second_segment :] += config.max_position_embeddings
        sequence.wholes = [range(sequence.num_prompt)]
        sequence.lay_out()[0, :-1] = places

    def kernel_cases(self, has_adapters: bool) -> Iterator[cases.Case]:
        shape = cases.WeightShape.of
        yield cases.Embed(shape(self.embedding))
        yield cases.Embed(shape(self.places))
        yield cases.Norm(self.config.hidden_size, "layer")
        for layer in self.layers:
            yield from (cases.Matmul(shape(weight)) for weight in (layer.qkv, layer.out, layer.down))
            yield cases.Matmul(shape(layer.up), "gelu")
        yield from super().kernel_cases(has_adapters)

    def _load(self) -> None:
        config, read = self.config, self._checkpoint.read
        names, hidden = NAMES.get(config.model_type, Names()), config.hidden_size
        self.layers = [self._load_layer(f"{names.layers}.{i}", names) for i in range(config.num_hidden_layers)]
        self.embedding = self._embedding("embeddings.word_embeddings.weight")
        self.first_norm = self._load_norm("embeddings.LayerNorm")
        places = read("embeddings.position_embeddings.weight", (config.max_position_embeddings, hidden)).float()
        if config.type_vocab_size:
            places = (
                places + read("embeddings.token_type_embeddings.weight", (config.type_vocab_size, hidden))[:2, None]
            )
        self.places = self.kernels.pack(places.reshape(-1, hidden))  # by segment, then position
        if (bias := self._by_layer[0].bias) is not None:
            shape, context = (BUCKETS, config.num_attention_heads), bias.shape[1] // 2
            table = read("encoder.relative_attention_bias.weight", shape, range(BUCKETS), self._share.heads)
            bias.copy_(table[_buckets(torch.arange(-context, context))].T)
        body = ("embeddings.", "encoder.", "transformer.")  # the rest are heads
        self._checkpoint.check_all_read(lambda name: not name.startswith(body) or name.endswith("_ids"))

    def _load_layer(self, prefix: str, names: Names) -> Layer:
        pack = self.kernels.pack
        return Layer(
            pack(*self._by_outputs({f"{prefix}.{name}": self._queries for name in names.qkv.split()}, True)),
            pack(*self._by_inputs(f"{prefix}.{names.out}", self._queries, True)),
            self._load_norm(f"{prefix}.{names.attention_norm}"),
            pack(*self._by_outputs({f"{prefix}.{names.up}": self._inner}, True)),
            pack(*self._by_inputs(f"{prefix}.{names.down}", self._inner, True)),
            self._load_norm(f"{prefix}.{names.mlp_norm}"),
        )

    def _load_norm(self, name: str) -> Tensor:
        return torch.stack([self._vector(f"{name}.weight"), self._vector(f"{name}.bias")])


def _buckets(offsets: Tensor) -> Tensor:
    """From a key's position less its query's. Each direction has a bucket for each near one, and wider ones beyond."""
    distances, near = offsets.abs(), BUCKETS // 4
    far = near + ((distances.clamp(min=near) / near).log() / math.log(FARTHEST / near) * near).long()
    return torch.where(distances < near, distances, far.clamp(max=2 * near - 1)) + 2 * near * (offsets > 0)
