"""The small layers after pooling: a classifier, or an embedder's projections. Every rank holds them whole."""

from dataclasses import dataclass

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.kernels.operands.weights import Weight
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_text.pooling_config import PoolingConfig


@dataclass(frozen=True)
class HeadLayer:
    weight: Weight
    activation: str


def load_head(config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels) -> list[HeadLayer]:
    """Give the layers that a pooled state goes through, in order. There may be none."""
    pooling = config.pooling
    if not pooling:
        return []
    width = config.hidden_size * len(pooling.pooling_mode)
    if pooling.dense:
        return _load_projections(pooling, width, checkpoint, kernels)
    if pooling.task == "embed":
        return []
    return _load_classifier(config, pooling, width, checkpoint, kernels)


def _load_projections(pooling: PoolingConfig, width: int, checkpoint: Checkpoint, kernels: Kernels) -> list[HeadLayer]:
    """sentence-transformers keeps each of these in a folder of its own."""
    layers = []
    for dense in pooling.dense:
        if dense.in_features != width:
            raise StartupError(f"{dense.path} takes {dense.in_features} numbers, but what precedes it gives {width}")
        source = Checkpoint(checkpoint.folder / dense.path)
        source.digest = checkpoint.digest  # so that the model's fingerprint covers these weights too
        weight = _load_weight(source, kernels, "linear", (dense.out_features, width), has_bias=dense.bias)
        layers.append(HeadLayer(weight, dense.activation_function))
        width = dense.out_features
    return layers


def _load_classifier(
    config: ModelConfig, pooling: PoolingConfig, width: int, checkpoint: Checkpoint, kernels: Kernels
) -> list[HeadLayer]:
    classifier = config.family.classifier
    is_by_token = pooling.task == "token_classify"  # such a head is always a single layer
    output = "classifier" if is_by_token and config.is_encoder else classifier.output
    if f"{output}.weight" not in checkpoint.unread:
        raise StartupError(f"The checkpoint has no head for the task {pooling.task}: {output}.weight is missing")

    layers = []
    if classifier.hidden and not is_by_token:
        weight = _load_weight(checkpoint, kernels, classifier.hidden, (width, width), has_bias=True)
        layers.append(HeadLayer(weight, classifier.activation))
    has_bias = f"{output}.bias" in checkpoint.unread
    weight = _load_weight(checkpoint, kernels, output, (len(pooling.labels), width), has_bias=has_bias)
    return [*layers, HeadLayer(weight, "identity")]


def _load_weight(source: Checkpoint, kernels: Kernels, name: str, shape: tuple[int, int], has_bias: bool) -> Weight:
    bias = source.read(f"{name}.bias", shape[:1]) if has_bias else None
    return kernels.pack(source.read(f"{name}.weight", shape), bias)
