"""MLPs of two matmuls. Each rank holds a slice of the intermediate dimension."""

from collections.abc import Sequence

from torch import Tensor

from tokenloom_shard.checkpoint.split import RankSlice
from tokenloom_shard.kernels.operands.weights import Activation
from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import ColumnParallelLinear, Linear, RowParallelLinear, stored_as
from tokenloom_shard.model.mlps.base import Mlp, activation_of
from tokenloom_shard.model.sublayer import LayerConfig


class DenseMlp(Mlp):
    """An up projection, whose kernel applies the activation, and then a down projection. An expert is one too."""

    def __init__(
        self,
        layer: LayerConfig,
        up_names: Sequence[str],
        down_name: str,
        width: int,
        intermediate: RankSlice,
        activation: Activation,
        has_bias: bool,
    ) -> None:
        """The names are within the layer, as in `TensorNames`. `width` is that of the input and of the output."""
        super().__init__(layer)
        outputs = [intermediate, intermediate] if activation.is_gated else [intermediate]
        modules = stored_as([layer.name(name) for name in up_names], outputs)
        self.up = ColumnParallelLinear(modules, width, has_bias, activation)
        self.down = RowParallelLinear(layer.name(down_name), intermediate, width, has_bias)

    @property
    def linears(self) -> list[Linear]:
        return [self.up, self.down]

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = self.up.forward(x, context)
        return self.down.forward(x, context)


class GatedMlp(DenseMlp):
    """Llama's MLP: down(activation(gate(x)) * up(x)). Nemotron's is the same without the gate."""

    def __init__(self, layer: LayerConfig, intermediate: RankSlice | None = None) -> None:
        """`intermediate` is for a layer whose width is not the config's."""
        config = layer.model
        names = config.family.names
        intermediate = intermediate or layer.split(config.intermediate_size)
        activation = activation_of(config)
        super().__init__(layer, names.up, names.down, config.hidden_size, intermediate, activation, config.mlp_bias)


class GeluMlp(DenseMlp):
    """BERT's MLP: down(gelu(up(x))), with biases."""

    def __init__(self, layer: LayerConfig) -> None:
        config = layer.model
        names = config.family.names
        intermediate = layer.split(config.intermediate_size)
        activation = Activation("gelu")
        super().__init__(layer, names.up, names.down, config.hidden_size, intermediate, activation, has_bias=True)
