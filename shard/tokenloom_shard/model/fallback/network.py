"""What both ways to run a model of transformers share."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.config import NetworkConfig
from tokenloom_shard.hardware.ranks import TensorParallelGroup
from tokenloom_shard.kernels.reference import Kernels
from tokenloom_shard.model.fallback.linears import packed_weights
from tokenloom_shard.model.layouts import read_layout
from tokenloom_shard.model.loader import tensors_of
from tokenloom_shard.model.network import Network
from tokenloom_shard.scheduler.transcript import PromptLayout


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

    def lay_out(self, request: pb.Sequence, max_new_tokens: int) -> PromptLayout:
        layout = read_layout(request, self.config.hidden_size)
        if request.hidden_states:
            raise InvalidRequest("cannot be had from a model that transformers runs", "hidden_states")
        if layout.bidirectional_spans or any(span.offsets for span in request.embeddings):
            raise InvalidRequest("can only stand in for text with a model that transformers runs", "embeddings")
        return layout

    def constants(self) -> Iterator[Tensor]:
        """Buffers are left out, since a model may change them as it runs."""
        yield from self.model.parameters()
        for weight in packed_weights(self.model):
            yield from tensors_of(weight)

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden
