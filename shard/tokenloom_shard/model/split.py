"""Which part of the model each rank holds."""

from dataclasses import dataclass

from tokenloom_proto.errors import StartupError
from tokenloom_shard.model.config import ModelConfig

ALIGNMENT = 64  # kernels are fastest on widths that are multiples of this


@dataclass(frozen=True)
class Share:
    heads: range
    kv_heads: range
    inner: range  # of the MLP
    vocabulary: range

    def num_parameters(self, config: ModelConfig) -> int:
        layer = 2 * (len(self.heads) + len(self.kv_heads)) * config.head_dim
        layer += (2 if config.is_encoder else 3) * len(self.inner)
        tables = len(self.vocabulary) * (1 if config.tie_word_embeddings or config.recipe else 2)
        return (layer * config.num_hidden_layers + tables) * config.hidden_size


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
    inner, vocabulary = (_divide(range(size), num_ranks) for size in (config.intermediate_size, config.vocab_size))
    return [Share(*both, *rest) for both, *rest in zip(heads, inner, vocabulary, strict=True)]


def _divide(items: range, count: int) -> list[range]:
    unit = ALIGNMENT if len(items) >= 4 * ALIGNMENT * count else 1
    units = -(-len(items) // unit)
    return [items[units * i // count * unit : units * (i + 1) // count * unit] for i in range(count)]
