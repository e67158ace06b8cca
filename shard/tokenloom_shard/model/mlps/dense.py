"""MLPs of two matmuls. Each rank holds a slice of the intermediate dimension."""

from torch import Tensor

from tokenloom_shard.model.forward_context import ForwardContext
from tokenloom_shard.model.linear import GatedLinear, GeluLinear, Linear, RowParallelLinear, stored_as
from tokenloom_shard.model.mlps.base import Mlp, gate_of
from tokenloom_shard.model.sublayer import LayerConfig


class DenseMlp(Mlp):
    """An up projection, whose kernel applies the activation, and then a down projection."""

    up: Linear
    down: Linear

    @property
    def linears(self) -> list[Linear]:
        return [self.up, self.down]

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = self.up.forward(x, context)
        return self.down.forward(x, context)


class GatedMlp(DenseMlp):
    """Llama's MLP: down(activation(gate(x)) * up(x))."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        names = config.family.names
        intermediate = layer.split(config.intermediate_size)
        modules = stored_as([layer.name(name) for name in names.up], [intermediate, intermediate])
        self.up = GatedLinear(modules, config.hidden_size, gate_of(config), config.mlp_bias)
        self.down = RowParallelLinear(layer.name(names.down), intermediate, config.hidden_size, config.mlp_bias)


class GeluMlp(DenseMlp):
    """BERT's MLP: down(gelu(up(x))), with biases."""

    def __init__(self, layer: LayerConfig) -> None:
        super().__init__(layer)
        config = layer.model
        names = config.family.names
        intermediate = layer.split(config.intermediate_size)
        (up,) = names.up
        self.up = GeluLinear({layer.name(up): intermediate}, config.hidden_size, has_bias=True)
        self.down = RowParallelLinear(layer.name(names.down), intermediate, config.hidden_size, has_bias=True)
