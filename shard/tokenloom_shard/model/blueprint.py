"""The tables of the kinds of layer, and the model that a config makes of them."""

from collections.abc import Iterator

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.split import check_num_ranks, split_evenly
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.mixers.attention import AttentionMixer
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.mixers.relative_bias import RelativeBiasAttention
from tokenloom_shard.model.mlps.base import Mlp
from tokenloom_shard.model.mlps.dense import GatedMlp, GeluMlp
from tokenloom_shard.model.mlps.experts import ExpertsMlp
from tokenloom_shard.model.sublayer import LayerConfig, Sublayer
from tokenloom_shard.scheduler.cache_specs import CacheSpec

# Families pick from these by name, since the launcher reads the families and must not import torch.
MIXERS: dict[str, type[Mixer]] = {
    "attention": AttentionMixer,
    "relative_bias_attention": RelativeBiasAttention,
}
MLPS: dict[str, type[Mlp]] = {
    "gated": GatedMlp,
    "gelu": GeluMlp,
    "experts": ExpertsMlp,
}


class Blueprint:
    """One rank's part of a model: a mixer and an MLP for each layer, and a slice of the vocabulary.

    It is made from the config alone, so it can say how much memory a model needs before any weight is read. A network
    makes one, and loads its sublayers.
    """

    def __init__(self, config: ModelConfig, rank: int = 0, num_ranks: int = 1) -> None:
        check_num_ranks(config, num_ranks)
        self.config = config
        self.vocabulary = split_evenly(config.vocab_size, rank, num_ranks).only_range
        self.mixers: list[Mixer] = []
        self.mlps: list[Mlp] = []
        family = config.family
        for index in range(config.num_hidden_layers):
            layer = LayerConfig(config, index, rank, num_ranks)
            mixer_kind = family.mixers[layer.layer_type]
            mlp_kind = family.sparse_mlp if config.has_experts(index) else family.dense_mlp
            self.mixers.append(MIXERS[mixer_kind](layer))
            self.mlps.append(MLPS[mlp_kind](layer))

    @property
    def num_parameters(self) -> int:
        config = self.config
        num_tables = 1 if config.tie_word_embeddings or config.pooling else 2
        in_tables = num_tables * len(self.vocabulary) * config.hidden_size
        return in_tables + sum(sublayer.num_parameters for sublayer in self.sublayers())

    def sublayers(self) -> Iterator[Sublayer]:
        """Give the mixers and MLPs in the order in which they run."""
        for mixer, mlp in zip(self.mixers, self.mlps, strict=True):
            yield mixer
            yield mlp

    def cache_specs(self, kernels: Kernels, context_length: int) -> list[CacheSpec]:
        """A model that sees its whole input at once keeps nothing between steps, so its layers share one cache."""
        mixers = self.mixers if self.config.is_causal else self.mixers[:1]
        return [mixer.cache_spec(kernels, context_length) for mixer in mixers]

    def mixing_cases(self) -> list[cases.Case]:
        """Give the uses of kernels that can be checked without the weights."""
        return [case for mixer in self.mixers for case in mixer.mixing_cases()]
