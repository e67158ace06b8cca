"""The operations of a model in plain torch. This is what they mean; faster kernels override them and must agree."""

from tokenloom_shard.kernels.reference.attention import AttentionKernels
from tokenloom_shard.kernels.reference.experts import ExpertKernels
from tokenloom_shard.kernels.reference.latent import LatentKernels
from tokenloom_shard.kernels.reference.recurrent import RecurrentKernels
from tokenloom_shard.kernels.reference.rows import RowKernels
from tokenloom_shard.kernels.reference.sampling import SamplingKernels
from tokenloom_shard.kernels.reference.scan import ScanKernels
from tokenloom_shard.kernels.reference.split_norm import SplitNormKernels


class Kernels(
    AttentionKernels,
    LatentKernels,
    ScanKernels,
    RecurrentKernels,
    ExpertKernels,
    SplitNormKernels,
    RowKernels,
    SamplingKernels,
):
    """The interface that models are written against, and its implementation in plain torch.

    An instance decides how weights and the KV cache lie in memory, so it can use only what its own kind has packed.
    Weights and the cache are in `dtype`. The residual stream and logits are float32.
    """
