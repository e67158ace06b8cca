"""The one decoder, written against the kernels' interface. Each rank runs it on its own share of the weights."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.batch import Batch
from tokenloom_shard.group import Group
from tokenloom_shard.kernels.reference import Attention, Kernels, Weight
from tokenloom_shard.model.checkpoint import Checkpoint
from tokenloom_shard.model.config import ModelConfig
from tokenloom_shard.model.rotary import rotary_table
from tokenloom_shard.model.split import split


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    out: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


class Decoder:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, group: Group, context: int):
        self.config = config
        self.kernels = kernels
        self.group = group
        shares = split(config, group.size)
        share = self._share = shares[group.rank]
        self._vocabulary_widths = [len(other.vocabulary) for other in shares]
        self.attention = Attention(
            len(share.heads),
            len(share.kv_heads),
            config.head_dim,
            scale=config.head_dim**-0.5,
            window=config.sliding_window,
            rotary=rotary_table(config, context).to(kernels.device.torch),
        )
        self.layers = [self._load_layer(checkpoint, f"model.layers.{i}") for i in range(config.num_hidden_layers)]
        self.final_norm = self._load_norm(checkpoint, "model.norm")
        table = (config.vocab_size, config.hidden_size)
        self.head = self.embedding = kernels.pack(checkpoint.read("model.embed_tokens.weight", table, share.vocabulary))
        if not config.tie_word_embeddings:
            self.head = kernels.pack(checkpoint.read("lm_head.weight", table, share.vocabulary))
        if extra := [name for name in checkpoint.unread if not name.endswith(("lm_head.weight", ".inv_freq"))]:
            raise StartupError(f"The checkpoint has tensors that config.json gives no place, such as {min(extra)}")
        self.digest = checkpoint.digest.hexdigest()

    def forward(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        """The final hidden states of the batch's output rows."""
        k, epsilon = self.kernels, self.config.rms_norm_eps
        x = self._add_up(k.embed(batch.token_ids, self.embedding, self._share.vocabulary.start))
        update = batch.embeddings
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = k.linear(k.norm(x, update, layer.attention_norm, epsilon), layer.qkv)
            attended = k.attend(qkv, cache, batch, self.attention)
            if layer is self.layers[-1]:  # the other rows have now left all that later tokens need
                x, attended = k.take_rows(x, batch.output_rows), k.take_rows(attended, batch.output_rows)
            update = self._add_up(k.linear(attended, layer.out))
            inner = k.gated(k.norm(x, update, layer.mlp_norm, epsilon), layer.gate_up)
            update = self._add_up(k.linear(inner, layer.down))
        return k.norm(x, update, self.final_norm, epsilon)

    def logits(self, hidden: Tensor) -> Tensor:
        """Whole on rank 0 only."""
        return self.group.join_columns(self.kernels.logits(hidden, self.head), self._vocabulary_widths)

    def tensors(self) -> Iterator[Tensor]:
        """Every weight, in a fixed order."""
        parts = [part for layer in self.layers for part in vars(layer).values()]
        for part in (*parts, self.final_norm, self.embedding, self.head):
            yield from [part] if isinstance(part, Tensor) else [t for t in (part.data, part.bias) if t is not None]

    def _add_up(self, partial: Tensor) -> Tensor:
        if not self.group.is_alone:
            self.kernels.apply(self.group.add_up, partial)
        return partial

    def _load_layer(self, checkpoint: Checkpoint, prefix: str) -> Layer:
        config, share, dim = self.config, self._share, self.config.head_dim
        # For each kind of feature: how many there are, and which of them are ours.
        q = (config.num_attention_heads * dim, range(share.heads.start * dim, share.heads.stop * dim))
        kv = (config.num_key_value_heads * dim, range(share.kv_heads.start * dim, share.kv_heads.stop * dim))
        inner, hidden = (config.intermediate_size, share.inner), config.hidden_size

        def by_outputs(block: str, has_bias: bool, **parts: tuple[int, range]) -> tuple[Tensor, Tensor | None]:
            def read(kind: str, *rest: int) -> Tensor:
                names = [(f"{prefix}.{block}.{name}.{kind}", *part) for name, part in parts.items()]
                return torch.cat([checkpoint.read(name, (size, *rest), ours) for name, size, ours in names])

            return read("weight", hidden), read("bias") if has_bias else None

        def by_inputs(name: str, has_bias: bool, size: int, ours: range) -> tuple[Tensor, Tensor | None]:
            weight = checkpoint.read(f"{prefix}.{name}.weight", (hidden, size), range(hidden), ours)
            bias = checkpoint.read(f"{prefix}.{name}.bias", (hidden,)) if has_bias else None
            return weight, bias if self.group.rank == 0 else None  # the ranks' results are added up

        return Layer(
            self._load_norm(checkpoint, f"{prefix}.input_layernorm"),
            self.kernels.pack(*by_outputs("self_attn", config.attention_bias, q_proj=q, k_proj=kv, v_proj=kv)),
            self.kernels.pack(*by_inputs("self_attn.o_proj", config.attention_bias, *q)),
            self._load_norm(checkpoint, f"{prefix}.post_attention_layernorm"),
            self.kernels.pack_gated(*by_outputs("mlp", config.mlp_bias, gate_proj=inner, up_proj=inner)),
            self.kernels.pack(*by_inputs("mlp.down_proj", config.mlp_bias, *inner)),
        )

    def _load_norm(self, checkpoint: Checkpoint, name: str) -> Tensor:
        weight = checkpoint.read(f"{name}.weight", (self.config.hidden_size,))
        return weight.to(self.kernels.device.torch, torch.float32, copy=True)
