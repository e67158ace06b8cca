"""What both ways to run a model of transformers share."""

from typing import Any

from torch import Tensor

from tokenloom_proto.errors import InvalidRequest
from tokenloom_shard.checkpoint.config import NetworkConfig
from tokenloom_shard.hardware.ranks import TensorParallelGroup
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.network import Network
from tokenloom_shard.scheduler.sequence import Sequence


class Fallback(Network):
    """A model that the code of transformers runs, on one rank.

    Such models cap and scale their logits in ways of their own, so here the final state of a token is its logits.
    """

    def __init__(
        self, model: Any, config: NetworkConfig, kernels: Kernels, group: TensorParallelGroup, digest: str
    ) -> None:
        self.model = model  # its class may be one that the checkpoint brought
        self.config = config
        self.kernels = kernels
        self.group = group
        self.digest = digest
        self.cache_specs = []

    def prepare(self, sequence: Sequence) -> None:
        if sequence.request.hidden_states:
            raise InvalidRequest("cannot be had from a model that transformers runs", "hidden_states")
        if sequence.wholes or any(span.offsets for span in sequence.request.embeddings):
            raise InvalidRequest("can only stand in for text with a model that transformers runs", "embeddings")

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden
