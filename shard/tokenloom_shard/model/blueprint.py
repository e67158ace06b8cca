"""The model that a config describes, before any weight is read."""

from collections.abc import Iterator

from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.split import check_num_ranks, split_evenly
from tokenloom_shard.kernels import cases
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.layer import Layer
from tokenloom_shard.model.prediction import PredictionHead
from tokenloom_shard.model.sublayer import LayerConfig, Sublayer
from tokenloom_shard.scheduler.cache_specs import LayerSpec


class Blueprint:
    """One rank's part of a model: its layers, and a slice of the vocabulary.

    It is made from the config alone, so it can say how much memory a model needs before any weight is read. A network
    makes one, and loads its sublayers.
    """

    def __init__(self, config: ModelConfig, rank: int = 0, num_ranks: int = 1) -> None:
        check_num_ranks(config, num_ranks)
        self.config = config
        self.vocabulary = split_evenly(config.vocab_size, rank, num_ranks).only_range
        self.layers = [Layer(LayerConfig(config, index, rank, num_ranks)) for index in range(config.num_hidden_layers)]
        self.mixers = [layer.mixer for layer in self.layers if layer.mixer]
        self.mlps = [layer.mlp for layer in self.layers if layer.mlp]
        self.prediction_head = PredictionHead(config, rank, num_ranks) if config.runs_prediction_head else None
        if self.prediction_head:  # its cache is the last
            self.mixers.append(self.prediction_head.mixer)

    @property
    def num_parameters(self) -> int:
        config = self.config
        num_tables = 1 if config.tie_word_embeddings or config.pooling else 2
        in_tables = num_tables * len(self.vocabulary) * config.hidden_size
        in_head = self.prediction_head.num_parameters if self.prediction_head else 0
        return in_tables + in_head + sum(sublayer.num_parameters for sublayer in self.sublayers())

    def sublayers(self) -> Iterator[Sublayer]:
        """Give the mixers and MLPs in the order in which they run."""
        for layer in self.layers:
            yield from layer.sublayers

    def cache_specs(self, kernels: Kernels, context_length: int) -> list[LayerSpec]:
        """A model that sees its whole input at once keeps nothing between steps, so its layers share one cache."""
        mixers = self.mixers if self.config.is_causal else self.mixers[:1]
        return [mixer.cache_spec(kernels, context_length) for mixer in mixers]

    def mixing_cases(self) -> list[cases.Case]:
        """Give the uses of kernels that can be checked without the weights."""
        return [case for mixer in self.mixers for case in mixer.mixing_cases()]
