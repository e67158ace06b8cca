"""Runs a prediction head on every rank: over each step's tokens, to keep its cache whole, and ahead of them to guess.

Its keys and values lie in the model's own pages, as one more layer's. So they are cached, preempted and transferred
with those. The entry at a position depends on the token at the next one, so after a prefix hit the last entry of the
hit may stem from another continuation. That can cost a draft, and nothing more: only the head reads these entries.
"""

from array import array
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.kernels.batch import NO_TOKEN, BatchBuffer
from tokenloom_shard.model.decoder import Decoder
from tokenloom_shard.model.prediction import PredictionHead
from tokenloom_shard.runner.batch_builder import write_batch
from tokenloom_shard.runner.exchange import broadcast_batch, fill_in_draws
from tokenloom_shard.runner.kv_cache import KvCache
from tokenloom_shard.sampling.sampler import Sampler
from tokenloom_shard.scheduler.chunk import NO_POSITIONS, Chunk
from tokenloom_shard.scheduler.page_table import PageTable
from tokenloom_shard.scheduler.transcript import Transcript


class HeadRow(NamedTuple):
    """One position of a sequence, for the head to compute."""

    transcript: Transcript
    page_tables: list[PageTable]
    position: int
    next_token: int


class HeadRunner:
    """Owns the head's batch buffer and compiled pass, and the model's final states at the last step's draws.

    In its batches, a row's token id is that of the next position, and its `embeddings` are the states to go on from.
    """

    def __init__(self, network: Decoder, head: PredictionHead, cache: KvCache, limits: pb.Limits) -> None:
        self._network = network
        self._head = head
        self._group = network.group
        self._device = network.kernels.device
        self._cache_group = cache.layers[-1].group  # the only one of a sequence's tables that it reads
        self._buffer = BatchBuffer(
            pb.Limits(max_batch_size=limits.max_batch_size, max_batch_prefill_tokens=limits.max_batch_prefill_tokens),
            network.config.embedding_size,
            self._device,
            num_groups=1,
            most_table_entries=cache.layout.most_table_entries(limits),
        )
        own_cache = replace(cache.layers[-1], group=0)
        self._forward = network.kernels.compile(lambda batch: network.forward_head(batch, own_cache), self._buffer)
        self.drawn_states = torch.empty(0)
        self._drawn_rows: dict[Transcript, tuple[int, range]] = {}  # a sequence's first row there, and their positions

    @property
    def cost(self) -> float:
        """That of one guess, as a share of one of the model's steps, going by the weights that each reads."""
        blueprint = self._network.blueprint
        in_lm_head = len(blueprint.vocabulary) * self._network.config.hidden_size
        in_layers = sum(sublayer.num_parameters for sublayer in blueprint.sublayers())
        return (self._head.num_parameters + in_lm_head) / (in_layers + in_lm_head)

    def read(self, chunks: list[Chunk], hidden: Tensor, output_rows: Tensor, sampler: Sampler) -> None:
        """Fill the cache for a step that has just been sampled, without waiting for its tokens. Every rank calls this.

        `hidden` has the state of each token of the step, in the order of `output_rows`. Only rank 0 has `chunks`.
        """
        if chunks:
            ours = [
                Chunk(each.transcript, self._own(each.page_tables), each.start, each.end, drafts=each.drafts)
                for each in chunks
            ]
            write_batch(self._buffer, ours, sampler.last_rows, [])
            self._keep_drawn_states(chunks, hidden, sampler)
        token_ids, states = self._share_batch()
        if chunks:
            self._upload_ids(token_ids, self._next_ids(chunks, sampler))
            fill_in_draws(token_ids, sampler.last_ids)
        self._group.broadcast(token_ids)
        states.index_copy_(0, output_rows.long(), hidden.float())
        self._forward()

    def drawn_row(self, transcript: Transcript) -> int | None:
        """Give the row of `drawn_states` from which a sequence's last token was drawn, if that was in the last step."""
        first_row, positions = self._drawn_rows.get(transcript, (0, NO_POSITIONS))
        position = len(transcript.tokens) - 2
        return first_row + position - positions.start if position in positions else None

    def guess(self, rows: list[HeadRow], states: Tensor | None, num_draws: int) -> tuple[Tensor | None, Tensor]:
        """Compute one row for each of some sequences. Every rank calls this, and only rank 0 passes anything.

        Give the logits of the first `num_draws`, and for each row the state to go on from, until the next call.
        """
        if rows:
            chunks = [self._chunk_of(row, draws=index < num_draws) for index, row in enumerate(rows)]
            write_batch(self._buffer, chunks, {}, [])
        token_ids, our_states = self._share_batch()
        if states is not None:
            self._upload_ids(token_ids, array("i", [self._id_at(row.position, row.next_token) for row in rows]))
            our_states.copy_(states)
        self._group.broadcast(token_ids)
        self._group.broadcast(our_states)
        next_states = self._forward()
        drawn = next_states[: self._buffer.counts.draws]
        if not len(drawn):
            return None, next_states
        return self._network.logits(self._head.normed(self._network.kernels, drawn)), next_states

    def _own(self, page_tables: list[PageTable]) -> list[PageTable]:
        return [page_tables[self._cache_group]]

    def _chunk_of(self, row: HeadRow, draws: bool) -> Chunk:
        start = row.position
        stand_in = array("i", [0])  # past the transcript a chunk needs a token, though the ids are replaced anyway
        tables = self._own(row.page_tables)
        return Chunk(
            row.transcript, tables, start, start + 1, int(draws), hidden=range(start, start + 1), drafts=stand_in
        )

    def _share_batch(self) -> tuple[Tensor, Tensor]:
        """Put rank 0's batch on every device, and give its token ids and states, which are still to be filled in."""
        broadcast_batch(self._group, self._buffer)
        self._buffer.upload()
        num_tokens = self._buffer.counts.tokens
        return self._buffer.whole.token_ids[:num_tokens], self._buffer.whole.embeddings[:num_tokens]

    def _upload_ids(self, token_ids: Tensor, ids: "array[int]") -> None:
        self._device.upload_to(token_ids, torch.frombuffer(ids, dtype=torch.int32))

    def _next_ids(self, chunks: list[Chunk], sampler: Sampler) -> "array[int]":
        """Give the token that follows each row. Where one is being drawn, point to it as `write_batch` would."""
        ids = array("i")
        for chunk in chunks:
            first_row = len(ids)
            num_undrawn = chunk.num_tokens - chunk.num_draws
            known = chunk.transcript.tokens[chunk.start + 1 : chunk.start + 1 + num_undrawn]
            ids += known
            ids.extend([NO_TOKEN] * (num_undrawn - len(known)))  # nothing follows a prompt that is only scored
            if chunk.num_draws:
                first_draw = sampler.last_rows[chunk.transcript]
                ids.extend(-1 - row for row in range(first_draw, first_draw + chunk.num_draws))
            ids[first_row] = self._id_at(chunk.start, ids[first_row])
        return ids

    def _id_at(self, position: int, next_token: int) -> int:
        return NO_TOKEN if position == 0 and self._head.style.blanks_first_embedding else next_token

    def _keep_drawn_states(self, chunks: list[Chunk], hidden: Tensor, sampler: Sampler) -> None:
        self._drawn_rows = {
            chunk.transcript: (sampler.last_rows[chunk.transcript], range(chunk.end - chunk.num_draws, chunk.end))
            for chunk in chunks
            if chunk.num_draws and not chunk.is_void
        }
        self.drawn_states = hidden[: sum(chunk.num_draws for chunk in chunks)].clone()
