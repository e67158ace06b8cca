"""The tables of the kinds of sublayer, and the layer that a config makes of them."""

from tokenloom_shard.model.mixers.attention import AttentionMixer
from tokenloom_shard.model.mixers.base import Mixer
from tokenloom_shard.model.mixers.convolution import ConvolutionMixer
from tokenloom_shard.model.mixers.delta_rule import DeltaRuleMixer
from tokenloom_shard.model.mixers.latent import LatentAttentionMixer
from tokenloom_shard.model.mixers.relative_bias import RelativeBiasAttention
from tokenloom_shard.model.mixers.scan import SelectiveScanMixer
from tokenloom_shard.model.mlps.base import Mlp
from tokenloom_shard.model.mlps.dense import GatedMlp, GeluMlp
from tokenloom_shard.model.mlps.experts import ExpertsMlp
from tokenloom_shard.model.mlps.gemma4 import DenseBesideExperts, WidenedMlp
from tokenloom_shard.model.mlps.per_layer_input import PerLayerInput
from tokenloom_shard.model.sublayer import LayerConfig

# Families pick from these by name, since the launcher reads the families and must not import torch.
MIXERS: dict[str, type[Mixer]] = {
    "attention": AttentionMixer,
    "latent_attention": LatentAttentionMixer,
    "relative_bias_attention": RelativeBiasAttention,
    "selective_scan": SelectiveScanMixer,
    "delta_rule": DeltaRuleMixer,
    "short_convolution": ConvolutionMixer,
}
MLPS: dict[str, type[Mlp]] = {
    "gated": GatedMlp,
    "gelu": GeluMlp,
    "experts": ExpertsMlp,
    "widened": WidenedMlp,
    "dense_beside_experts": DenseBesideExperts,
}


class Layer:
    """One rank's part of a layer: usually a mixer and then an MLP, though in some families just one of the two."""

    def __init__(self, config: LayerConfig) -> None:
        self.config = config
        model = config.model
        family = model.family
        mixer_kind = family.mixers[config.layer_type]
        usual_mlp_kind = family.sparse_mlp if model.has_experts(config.index) else family.dense_mlp
        mlp_kind = family.mlps.get(config.layer_type, usual_mlp_kind)
        self.mixer = MIXERS[mixer_kind](config) if mixer_kind else None
        self.mlp = MLPS[mlp_kind](config) if mlp_kind else None
        self.per_layer_input = PerLayerInput(config) if model.hidden_size_per_layer_input else None

    @property
    def sublayers(self) -> list[Mixer | Mlp]:
        """Those that it has, in the order in which they run."""
        return [sublayer for sublayer in (self.mixer, self.mlp, self.per_layer_input) if sublayer]
