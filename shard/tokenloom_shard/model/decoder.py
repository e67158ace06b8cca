"""The one decoder, written against the kernels' interface."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_proto.errors import StartupError
from tokenloom_shard.batch import Batch
from tokenloom_shard.kernels.reference import Attention, Kernels, Weight
from tokenloom_shard.model.checkpoint import Checkpoint
from tokenloom_shard.model.config import ModelConfig
from tokenloom_shard.model.rotary import rotary_table


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Weight
    out: Weight
    mlp_norm: Tensor
    gate_up: Weight
    down: Weight


class Decoder:
    def __init__(self, config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, num_positions: int) -> None:
        self.config = config
        self.kernels = kernels
        self.attention = Attention(
            config.num_attention_heads,
            config.num_key_value_heads,
            config.head_dim,
            scale=config.head_dim**-0.5,
            window=config.sliding_window,
            rotary=rotary_table(config, num_positions),
        )
        self.layers = [_load_layer(config, checkpoint, kernels, i) for i in range(config.num_hidden_layers)]
        self.final_norm = _load_norm(checkpoint, "model.norm", config.hidden_size)
        table = (config.vocab_size, config.hidden_size)
        self.head = self.embedding = kernels.pack(checkpoint.read("model.embed_tokens.weight", *table))
        if not config.tie_word_embeddings:
            self.head = kernels.pack(checkpoint.read("lm_head.weight", *table))
        if extra := [name for name in checkpoint.unread if not name.endswith(("lm_head.weight", ".inv_freq"))]:
            raise StartupError(f"The checkpoint has tensors that config.json gives no place, such as {min(extra)}")

    def forward(self, batch: Batch, caches: list[Tensor]) -> Tensor:
        """The final hidden states of the batch's output rows."""
        k, epsilon = self.kernels, self.config.rms_norm_eps
        x, update = k.embed(batch.token_ids, self.embedding), None
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = k.linear(k.norm(x, update, layer.attention_norm, epsilon), layer.qkv)
            attended = k.attend(qkv, cache, batch, self.attention)
            if layer is self.layers[-1]:  # the other rows have now left all that later tokens need
                x, attended = k.take_rows(x, batch.output_rows), k.take_rows(attended, batch.output_rows)
            update = k.linear(attended, layer.out)
            update = k.linear(k.gated(k.norm(x, update, layer.mlp_norm, epsilon), layer.gate_up), layer.down)
        return k.norm(x, update, self.final_norm, epsilon)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self.head)


def _load_layer(config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels, index: int) -> Layer:
    prefix, hidden, inner = f"model.layers.{index}", config.hidden_size, config.intermediate_size
    q, kv = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim

    def fuse(block: str, inputs: int, **outputs: int) -> tuple[Tensor, Tensor | None]:
        sizes = {f"{prefix}.{block}.{name}": size for name, size in outputs.items()}
        weight = torch.cat([checkpoint.read(f"{name}.weight", size, inputs) for name, size in sizes.items()])
        if not (config.mlp_bias if block == "mlp" else config.attention_bias):
            return weight, None
        return weight, torch.cat([checkpoint.read(f"{name}.bias", size) for name, size in sizes.items()])

    return Layer(
        _load_norm(checkpoint, f"{prefix}.input_layernorm", hidden),
        kernels.pack(*fuse("self_attn", hidden, q_proj=q, k_proj=kv, v_proj=kv)),
        kernels.pack(*fuse("self_attn", q, o_proj=hidden)),
        _load_norm(checkpoint, f"{prefix}.post_attention_layernorm", hidden),
        kernels.pack_gated(*fuse("mlp", hidden, gate_proj=inner, up_proj=inner)),
        kernels.pack(*fuse("mlp", inner, down_proj=hidden)),
    )


def _load_norm(checkpoint: Checkpoint, name: str, size: int) -> Tensor:
    return checkpoint.read(f"{name}.weight", size).to(torch.float32, copy=True)
