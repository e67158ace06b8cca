"""Which part of the model each rank holds."""

from dataclasses import dataclass

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import ModelConfig

ALIGNMENT = 64  # kernels are fastest on widths that are multiples of this


@dataclass(frozen=True)
class Share:
    heads: range
    kv_heads: range
    inner: range  # of the MLP
    vocabulary: range
    expert_inner: range  # of each expert

    def num_parameters(self, config: ModelConfig) -> int:
        attention = 2 * (len(self.heads) + len(self.kv_heads)) * config.head_dim
        mlp = (2 if config.is_encoder else 3) * len(self.inner)
        experts = config.num_local_experts * (3 * len(self.expert_inner) + 1)
        layers = sum(attention + (experts if config.has_experts(i) else mlp) for i in range(config.num_hidden_layers))
        tables = len(self.vocabulary) * (1 if config.tie_word_embeddings or config.pooling else 2)
        return (layers + tables) * config.hidden_size


def split(config: ModelConfig, num_ranks: int) -> list[Share]:
    """A query head stays with its key/value head. With more ranks than those, several hold a copy of one."""
    if num_ranks > config.num_attention_heads:
        raise StartupError(f"--num-shard {num_ranks} is more than the model's {config.num_attention_heads} heads")
    kv_heads = config.num_key_value_heads
    group = config.num_attention_heads // kv_heads
    if num_ranks <= kv_heads:
        heads = [(range(kv.start * group, kv.stop * group), kv) for kv in _divide(range(kv_heads), num_ranks)]
    else:
        heads = [
            (queries, range(kv, kv + 1))
            for kv, ranks in enumerate(_divide(range(num_ranks), kv_heads))
            for queries in _divide(range(kv * group, (kv + 1) * group), len(ranks))
        ]
    widths = (config.intermediate_size, config.vocab_size, config.moe_intermediate_size)
    others = [_divide(range(width), num_ranks) for width in widths]
    return [Share(*both, *rest) for both, *rest in zip(heads, *others, strict=True)]


def _divide(items: range, count: int) -> list[range]:
    unit = ALIGNMENT if len(items) >= 4 * ALIGNMENT * count else 1
    units = -(-len(items) // unit)
    return [items[units * i // count * unit : units * (i + 1) // count * unit] for i in range(count)]
