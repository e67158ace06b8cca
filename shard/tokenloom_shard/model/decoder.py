"""The one decoder."""

import itertools
from dataclasses import dataclass

from torch import Tensor

from tokenloom_shard.batch import Batch
from tokenloom_shard.kernels.reference import LowRank, Site, Weight
from tokenloom_shard.model.network import Network
from tokenloom_shard.model.split import split


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    out: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


class Decoder(Network):
    def forward(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        k, epsilon = self.kernels, self.config.rms_norm_eps
        x = self._add_up(k.embed(batch.token_ids, self.embedding, self._share.vocabulary.start))
        update, adapters, sites = batch.embeddings, batch.adapters, itertools.count()

        def adapted() -> LowRank | None:
            """For the next of `sites`."""
            return (
                self.slots.low_rank(next(sites), adapters, batch.counts[-1]) if self.slots and batch.may_adapt else None
            )

        for index, layer in enumerate(self.layers):
            qkv = k.linear(k.norm(x, update, layer.attention_norm, epsilon), layer.qkv, adapted())
            attended = k.attend(qkv, caches[index % len(caches)], batch, self.attention)
            if layer is self.layers[-1]:  # the other rows have now left all that later tokens need
                x, attended = k.take_rows(x, batch.output_rows), k.take_rows(attended, batch.output_rows)
                adapters = batch.output_adapters
            update = self._add_up(k.linear(attended, layer.out, adapted()))
            inner = k.gated(k.norm(x, update, layer.mlp_norm, epsilon), layer.gate_up, adapted())
            update = self._add_up(k.linear(inner, layer.down, adapted()))
        return k.norm(x, update, self.final_norm, epsilon)

    def sites(self) -> list[Site]:
        return [site for i in range(len(self.layers)) for site in self._sites(f"model.layers.{i}")]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.group.join_columns(self.kernels.logits(hidden, self.head), self._vocabulary_widths)

    def _load(self) -> None:
        config = self.config
        self._vocabulary_widths = [len(share.vocabulary) for share in split(config, self.group.size)]
        self.layers = [self._load_layer(f"layers.{i}") for i in range(config.num_hidden_layers)]
        self.final_norm = self._vector("norm.weight")
        self.head = self.embedding = self.kernels.pack(self._table("embed_tokens.weight"))
        if not config.tie_word_embeddings and not config.recipe:
            self.head = self.kernels.pack(self._table("lm_head.weight"))
        self._checkpoint.check_all_read(lambda name: not name.startswith("layers.") or ".inv_freq" in name)

    def _load_layer(self, prefix: str) -> Layer:
        config, k, (qkv, out, gate_up, down) = self.config, self.kernels, self._sites(prefix)
        return Layer(
            self._vector(f"{prefix}.input_layernorm.weight"),
            k.pack(*self._by_outputs(qkv.modules, config.attention_bias)),
            k.pack(*self._by_inputs(min(out.modules), out.inputs, config.attention_bias)),
            self._vector(f"{prefix}.post_attention_layernorm.weight"),
            k.pack_gated(*self._by_outputs(gate_up.modules, config.mlp_bias)),
            k.pack(*self._by_inputs(min(down.modules), down.inputs, config.mlp_bias)),
        )

    def _sites(self, prefix: str) -> list[Site]:
        """A layer's products, in the order in which they run."""
        attention, mlp, size = f"{prefix}.self_attn", f"{prefix}.mlp", self.config.hidden_size
        hidden, queries, keys, inner = (size, range(size)), self._queries, self._keys, self._inner
        return [
            Site({f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}, hidden),
            Site({f"{attention}.o_proj": hidden}, queries),
            Site({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, is_gated=True),
            Site({f"{mlp}.down_proj": hidden}, inner),
        ]
