"""Runs steps on the model: rank 0 with `forward` and `sample`, the other ranks with `follow`."""

from array import array

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.batch import BatchBuffer
from tokenloom_shard.model.network import Network
from tokenloom_shard.runner.batch_builder import write_batch
from tokenloom_shard.runner.kv_cache import KvCache
from tokenloom_shard.sampling.pooling import Pooler
from tokenloom_shard.sampling.sampler import Sampler
from tokenloom_shard.scheduler.chunk import Chunk, PendingResults


class Runner:
    """Owns one rank's KV cache and batch buffer, and the compiled forward pass that points into both.

    It decides nothing: it computes whatever chunks it is given, in the pages that they name. On a GPU, no method waits
    for the device.
    """

    def __init__(self, network: Network, limits: pb.Limits) -> None:
        self.network = network
        self.kernels = network.kernels
        self.cache = KvCache(network, limits.num_pages)
        self.sampler = Sampler(network)
        self.pooler = Pooler(network, network.config.pooling) if network.config.pooling else None
        self._group = network.group
        layout = self.cache.layout
        self._buffer = BatchBuffer(
            limits,
            network.config.hidden_size,
            self.kernels.device,
            num_groups=len(layout.groups),
            most_table_entries=layout.most_table_entries(limits),
        )
        self._forward = network.compile(self._buffer, self.cache.layers)
        self._output_rows = array("i")  # of the last step

    def forward(self, chunks: list[Chunk]) -> Tensor:
        """Send the step to the other ranks and run the model. Give the final states of the batch's output rows."""
        slots = self.network.slots
        adapters = [chunk.adapter_serial for chunk in chunks if chunk.adapter_serial]
        slot_serials = slots.choose(adapters) if slots and adapters else []
        self._output_rows = write_batch(self._buffer, chunks, self.sampler.last_rows, slot_serials)
        self._broadcast_batch()
        return self._run(chunks)

    def sample(self, chunks: list[Chunk], hidden: Tensor) -> PendingResults:
        """Start the rest of the step that `forward` began."""
        if self.pooler:
            return self.pooler.pool(chunks, hidden)
        return self.sampler.sample(chunks, hidden, self._buffer.counts, self._output_rows)

    def follow(self) -> bool:
        """Wait for rank 0's next step, and take part in it. Give False if rank 0 called `interrupt` instead."""
        self._broadcast_batch()
        counts = self._buffer.counts
        if not counts.tokens:
            return False
        self.sampler.follow(self._run([]), counts)
        return True

    def interrupt(self) -> None:
        """Send the other ranks an empty step, so that they stop waiting for one."""
        self._buffer.clear()
        self._broadcast_batch()

    def _broadcast_batch(self) -> None:
        if not self._group.is_alone:
            self._group.broadcast_on_host(self._buffer.head)
            if self._buffer.counts.table_entries:
                self._group.broadcast_on_host(self._buffer.tail)

    def _run(self, chunks: list[Chunk]) -> Tensor:
        buffer = self._buffer
        counts = buffer.counts
        buffer.upload()
        if self.network.slots and counts.adapted:
            self.network.slots.hold(buffer.serials)
        if counts.embedded:
            self._group.broadcast(buffer.whole.embeddings[: counts.tokens])
        if self.kernels.overlaps:
            self._fill_in_last_draws(buffer.whole.token_ids[: counts.tokens])
        return self._forward(chunks)

    def _fill_in_last_draws(self, token_ids: Tensor) -> None:
        """Replace the negative ids with the tokens that they point to, which only rank 0's device knows yet."""
        if self._group.rank == 0:
            rows = (-1 - token_ids).clamp(min=0)
            token_ids.copy_(torch.where(token_ids < 0, self.sampler.last_ids[rows], token_ids))
        self._group.broadcast(token_ids)
