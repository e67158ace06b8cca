"""The small layers after pooling: a classifier, or an embedder's projections. Every rank holds them whole."""

from dataclasses import dataclass

from tokenloom_proto.errors import StartupError
from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.checkpoint.reader import Checkpoint
from tokenloom_shard.kernels.reference import Kernels, Weight


@dataclass(frozen=True)
class HeadLayer:
    weight: Weight
    activation: str


def load_head(config: ModelConfig, checkpoint: Checkpoint, kernels: Kernels) -> list[HeadLayer]:
    def load(source: Checkpoint, name: str, outputs: int, inputs: int, has_bias: bool, activation: str) -> HeadLayer:
        bias = source.read(f"{name}.bias", (outputs,)) if has_bias else None
        return HeadLayer(kernels.pack(source.read(f"{name}.weight", (outputs, inputs)), bias), activation)

    if not (pooling_config := config.pooling):
        return []
    layers, width = [], config.hidden_size * len(pooling_config.pooling_mode)
    for dense in pooling_config.dense:
        if dense.in_features != width:
            raise StartupError(f"{dense.path} takes {dense.in_features} numbers, but what precedes it gives {width}")
        source = Checkpoint(checkpoint.folder / dense.path)
        source.digest = checkpoint.digest
        layers.append(load(source, "linear", dense.out_features, width, dense.bias, dense.activation_function))
        width = dense.out_features
    if pooling_config.task != "embed" and not pooling_config.dense:
        *first, last = config.family.classifier
        if pooling_config.task == "token_classify":
            first, last = [], "classifier" if config.is_encoder else last
        if f"{last}.weight" not in checkpoint.unread:
            raise StartupError(
                f"The checkpoint has no head for the task {pooling_config.task}: {last}.weight is missing"
            )
        if first:
            layers.append(load(checkpoint, first[0], width, width, True, first[1]))
        layers.append(
            load(checkpoint, last, len(pooling_config.labels), width, f"{last}.bias" in checkpoint.unread, "identity")
        )
    return layers
