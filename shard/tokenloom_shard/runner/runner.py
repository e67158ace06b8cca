"""Runs planned steps on the model: rank 0 with `forward` and `sample`, the others with `follow`."""

from collections.abc import Callable, Iterable
from itertools import accumulate, islice

import torch
from torch import Tensor

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.batch import BatchBuffer
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.model.network import Network
from tokenloom_shard.runner import batch_builder
from tokenloom_shard.sampling import logprobs as scoring
from tokenloom_shard.sampling import sampler
from tokenloom_shard.sampling.pooling import Pooler
from tokenloom_shard.scheduler.pages import pages_for
from tokenloom_shard.scheduler.planner import Chunk, Result
from tokenloom_shard.scheduler.sequence import Draw, Sequence

# Prompts are scored this many logits at a time, so that a long one takes no more memory.
SCORED_LOGITS = {"cpu": 2**21, "cuda": 2**25}
BROKEN_LOGITS = "The model's logits were NaN or infinite, or every token was banned"


class Runner:
    def __init__(self, network: Network, limits: pb.Limits) -> None:
        self.network = network
        self.kernels = network.kernels
        self.caches = [
            self.kernels.device.allocate((limits.num_pages, *spec.page_shape), self.kernels.dtype)
            for spec in network.cache_specs
        ]
        self._group = network.group
        most_table_entries = limits.max_batch_size * pages_for(limits.max_total_tokens)
        self._buffer = BatchBuffer(limits, network.config.hidden_size, self.kernels.device, 1, most_table_entries)
        self._forward = network.compile(self._buffer, [LayerCache(frames) for frames in self.caches])
        self._scored_rows = max(1, SCORED_LOGITS[self.kernels.device.kind] // network.config.vocab_size)
        self._last_rows: dict[Sequence, int] = {}
        self._last_ids = self._buffer.whole.token_ids.new_zeros(1)
        self._pooler = network.config.pooling and Pooler(network, network.config.pooling)

    def prepare(self, sequence: Sequence) -> None:
        self.network.prepare(sequence)
        if self._pooler:
            self._pooler.prepare(sequence)

    def forward(self, chunks: list[Chunk]) -> Tensor:
        slots, needed = self.network.slots, [c.sequence.adapter_serial for c in chunks if c.sequence.adapter]
        serials = slots.choose(needed) if slots and needed else []
        self._output_rows = batch_builder.fill(self._buffer, chunks, self._last_rows, serials)
        self._share_plan()
        return self._run()

    def sample(self, chunks: list[Chunk], hidden: Tensor) -> Callable[[], list[Result]]:
        """Start the rest of the step. The function returned waits for it."""
        if self._pooler:
            return self._pooler.pool(chunks, hidden)
        draws: list[Draw] = []
        self._last_rows = {}
        for chunk in chunks:
            if chunk.draws:
                self._last_rows[chunk.sequence] = len(draws)
                draws.append(Draw(chunk.sequence))
                if chunk.drafts:
                    draws += [Draw(chunk.sequence, chunk.drafts[:count]) for count in range(1, chunk.draws)]
        drawn: scoring.Later = list
        counts = self._buffer.counts
        if draws:
            rows = hidden if counts.draws == counts.outputs else hidden[: counts.draws]
            self._last_ids, drawn = sampler.sample(self.kernels, self.network.logits(rows), draws)
        scores = self._score_prompts(chunks, hidden[len(draws) :][: counts.scored]) if counts.scored else []
        states = self._hidden_states(chunks, hidden)

        def read() -> list[Result]:
            tokens, prompt_tokens, results = iter(drawn()), (token for part in scores for token in part()), []
            for chunk in chunks:
                results.append(result := Result([], []))
                _fill(result, result.tokens, islice(tokens, chunk.draws))
                if chunk.scored:
                    _fill(result, result.prompt_tokens, islice(prompt_tokens, len(chunk.scored)))
            for index, wait in states.items():
                results[index].hidden_states = wait()[0].numpy().tobytes()
            return results

        return read

    def follow(self) -> bool:
        """Wait for rank 0's next step, and take part in it. False if rank 0 called `interrupt` instead."""
        self._share_plan()
        counts = self._buffer.counts
        if not counts.tokens:
            return False
        hidden = self._run()
        for rows in (hidden[: counts.draws], *hidden[counts.draws :][: counts.scored].split(self._scored_rows)):
            if len(rows):
                self.network.logits(rows)
        return True

    def interrupt(self) -> None:
        self._buffer.clear()
        self._share_plan()

    def read_pages(self, pages: list[int]) -> bytes:
        """Every rank calls this. Rank 0 gets them all: by rank, then by layer."""
        ours = torch.cat([cache[pages].view(1, -1).view(torch.uint8) for cache in self.caches], 1)
        whole = self._group.join_columns(ours, self._group.collect(ours.numel()))
        return b"" if self._group.rank else whole.cpu().numpy().tobytes()

    def write_pages(self, pages: list[int], data: bytes) -> None:
        """Every rank calls this, and rank 0 has the data."""
        sizes = [len(pages) * cache[0].nbytes for cache in self.caches]
        shares, given = self._group.collect(sum(sizes)), self._group.collect(len(data))[0]
        if given not in (0, sum(shares)):
            raise InvalidRequest(f"{given} bytes came for pages of {sum(shares)}")
        whole = torch.frombuffer(bytearray(data or sum(shares)), dtype=torch.uint8).to(self.kernels.device.torch)
        self._group.share(whole)
        for cache, part in zip(self.caches, whole.split(shares)[self._group.rank].split(sizes), strict=True):
            cache[pages] = part.view(cache.dtype).view(len(pages), *cache.shape[1:])

    def _share_plan(self) -> None:
        if not self._group.is_alone:
            self._group.share_plan(self._buffer.head)
            if self._buffer.counts.table_entries:
                self._group.share_plan(self._buffer.tail)

    def _run(self) -> Tensor:
        buffer = self._buffer
        buffer.upload()
        if self.network.slots and buffer.counts.adapted:
            self.network.slots.hold(buffer.serials)
        if buffer.counts.embedded:
            self._group.share(buffer.whole.embeddings[: buffer.counts.tokens])
        if self.kernels.overlaps:  # some tokens are known only to rank 0's device
            ids = buffer.whole.token_ids[: buffer.counts.tokens]
            if self._group.rank == 0:
                ids.copy_(torch.where(ids < 0, self._last_ids[(-1 - ids).clamp(min=0)], ids))
            self._group.share(ids)
        return self._forward()

    def _hidden_states(self, chunks: list[Chunk], hidden: Tensor) -> dict[int, Callable[[], list[Tensor]]]:
        """By the index of the chunk."""
        if not any(chunk.hidden for chunk in chunks):
            return {}
        device, places = self.kernels.device, {row: place for place, row in enumerate(self._output_rows)}
        ends = accumulate(chunk.end - chunk.start for chunk in chunks)
        wanted = {
            index: torch.tensor([places[row] for row in range(end - len(chunk.hidden), end)])
            for index, (chunk, end) in enumerate(zip(chunks, ends, strict=True))
            if chunk.hidden
        }
        return {index: device.download([hidden[device.upload(rows)].float()]) for index, rows in wanted.items()}

    def _score_prompts(self, chunks: list[Chunk], hidden: Tensor) -> list[scoring.Later]:
        ids = self.kernels.device.upload(torch.tensor([c.sequence.tokens[i] for c in chunks for i in c.scored]))
        asks = [chunk.sequence.request.logprobs for chunk in chunks for _ in chunk.scored]
        parts = [slice(start, start + self._scored_rows) for start in range(0, len(hidden), self._scored_rows)]
        return [scoring.score(self.kernels, self.network.logits(hidden[part]), ids[part], asks[part]) for part in parts]


def _fill(result: Result, kept: list[pb.Token], tokens: Iterable[pb.Token | None]) -> None:
    """Up to the first that is broken."""
    for token in tokens:
        if token is None:
            result.error = BROKEN_LOGITS
        elif not result.error:
            kept.append(token)
