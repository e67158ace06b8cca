"""What the kernels are told of one layer's latent attention."""

from dataclasses import dataclass

from torch import Tensor

from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.operands.weights import Weight


@dataclass(frozen=True, kw_only=True)
class HeadWeights(Weight):
    """A matrix for each head, never quantised. `outputs` and `inputs` are those of one head.

    The matrices are rows of one stored layer, so the heads share the A of an adapter, and each has some rows of its B.
    If they are transposed, so is the adapter: each head has some columns of its A, and they share its B.
    """

    heads: int
    is_transposed: bool


@dataclass(frozen=True)
class LatentAttention:
    """One layer's latent attention on one rank.

    A token's entry in the cache is its latent and then its rotary key. Every head takes the whole entry as its key, and
    the latent as its value.
    """

    multi_query: Attention  # with one key/value head, as wide as an entry. Its `epsilon` is for the latent's norm
    gains: Tensor  # [latent_dim] in float32: of the RMS norm of the latent
    plain_dim: int  # the dimensions of each query that come before its rotary ones
    is_interleaved: bool  # whether neighbouring dimensions are rotated together, rather than those half apart

    @property
    def heads(self) -> int:
        return self.multi_query.heads

    @property
    def rotary_dim(self) -> int:
        return self.multi_query.rotary.shape[1]

    @property
    def latent_dim(self) -> int:
        return self.multi_query.head_dim - self.rotary_dim
