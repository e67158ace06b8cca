"""Runs steps on the model: rank 0 with `forward` and `sample`, the other ranks with `follow`."""

from array import array
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.batch import BatchBuffer
from tokenloom_shard.model.decoder import Decoder
from tokenloom_shard.model.network import Network
from tokenloom_shard.runner.batch_builder import write_batch
from tokenloom_shard.runner.exchange import broadcast_batch, fill_in_draws
from tokenloom_shard.runner.head_runner import HeadRow, HeadRunner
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
            network.config.embedding_size,
            self.kernels.device,
            num_groups=len(layout.groups),
            most_table_entries=layout.most_table_entries(limits),
        )
        self._forward = network.compile(self._buffer, self.cache.layers)
        self._output_rows = array("i")  # of the last step
        self.head: HeadRunner | None = None
        if isinstance(network, Decoder) and network.blueprint.prediction_head:
            self.head = HeadRunner(network, network.blueprint.prediction_head, self.cache, limits)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        """Send the step to the other ranks and run the model. Give the final states of the batch's output rows."""
        slots = self.network.slots
        adapters = [chunk.adapter_serial for chunk in chunks if chunk.adapter_serial]
        slot_serials = slots.choose(adapters) if slots and adapters else []
        if self.head:  # it reads the final state of every token
            chunks = [replace(chunk, hidden=range(chunk.start, chunk.end)) for chunk in chunks]
        self._output_rows = write_batch(self._buffer, chunks, self.sampler.last_rows, slot_serials)
        self._announce()
        broadcast_batch(self._group, self._buffer)
        return self._run(chunks)

    def sample(self, chunks: list[Chunk], hidden: Tensor) -> PendingResults:
        """Start the rest of the step that `forward` began."""
        if self.pooler:
            return self.pooler.pool(chunks, hidden)
        wait = self.sampler.sample(chunks, hidden, self._buffer.counts, self._output_rows)
        self._fill_head_cache(chunks, hidden)
        return wait

    def guess(self, rows: list[HeadRow], states: Tensor, num_draws: int) -> tuple[Tensor | None, Tensor]:
        """Between two steps, have all ranks run the prediction head. See `HeadRunner.guess`."""
        assert self.head
        self._announce(is_guess=True)
        return self.head.guess(rows, states, num_draws)

    def follow(self) -> bool:
        """Wait for rank 0's next step, and take part in it. Give False if rank 0 called `interrupt` instead."""
        if self._announce():
            assert self.head
            self.head.guess([], None, 0)
            return True
        broadcast_batch(self._group, self._buffer)
        counts = self._buffer.counts
        if not counts.tokens:
            return False
        hidden = self._run([])
        self.sampler.follow(hidden, counts)
        self._fill_head_cache([], hidden)
        return True

    def interrupt(self) -> None:
        """Send the other ranks an empty step, so that they stop waiting for one."""
        self._buffer.clear()
        self._announce()
        broadcast_batch(self._group, self._buffer)

    def _announce(self, is_guess: bool = False) -> bool:
        """Tell the other ranks whether the next batch is the prediction head's, and give what rank 0 said."""
        if not self.head or self._group.is_alone:
            return is_guess
        flag = torch.tensor([int(is_guess)])
        self._group.broadcast_on_host(flag)
        return bool(flag)

    def _fill_head_cache(self, chunks: list[Chunk], hidden: Tensor) -> None:
        if self.head:
            self.head.read(chunks, hidden, self._buffer.whole.output_rows[: len(hidden)], self.sampler)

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
            fill_in_draws(token_ids, self.sampler.last_ids)
        self._group.broadcast(token_ids)
