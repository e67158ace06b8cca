"""A step's input to the model: all its sequences end to end, in one flat buffer that never moves."""

import itertools
from array import array
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.pages import PAGE_SIZE, pages_for
from tokenloom_shard.planner import Chunk


@dataclass(frozen=True)
class Batch:
    """Views of int32. Recorded code holds views at full capacity, and reads from `counts` how much is in use."""

    counts: Tensor  # [3]: tokens, sequences, output rows
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]: page * PAGE_SIZE + offset, where the token's key and value go
    output_rows: Tensor  # [output rows]: the tokens whose logits are needed; those to draw from come first
    query_starts: Tensor  # [sequences + 1]: into the tokens
    page_starts: Tensor  # [sequences + 1]: into `pages`
    pages: Tensor  # every sequence's pages, end to end


class BatchBuffer:
    def __init__(self, limits: pb.Limits) -> None:
        sequences = limits.max_batch_size
        tokens = limits.max_batch_prefill_tokens + sequences
        pages = sequences * pages_for(limits.max_total_tokens)
        sizes = [3, tokens, tokens, tokens, tokens, sequences + 1, sequences + 1, pages]
        self.data = torch.zeros(sum(sizes), dtype=torch.int32)
        self.whole = Batch(*self.data.split(sizes))
        self._starts = [0, *itertools.accumulate(sizes[:-1])]
        self._memory = self.data.numpy().data

    def fill(self, chunks: list[Chunk]) -> None:
        token_ids, positions, slots, drawn, scored, pages = (array("i") for _ in range(6))
        query_starts, page_starts = array("i", [0]), array("i", [0])
        for chunk in chunks:
            sequence, span = chunk.sequence, range(chunk.start, chunk.end)
            if chunk.scored:
                shift = len(token_ids) - chunk.start - 1
                scored.extend(range(chunk.scored.start + shift, chunk.scored.stop + shift))
            token_ids += sequence.tokens[chunk.start : chunk.end]
            positions.extend(span)
            slots.extend([sequence.pages[i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in span])
            pages += sequence.pages[: pages_for(chunk.end)]
            query_starts.append(len(token_ids))
            page_starts.append(len(pages))
            if chunk.draws:
                drawn.append(len(token_ids) - 1)
        counts = array("i", [len(token_ids), len(chunks), len(drawn) + len(scored)])
        fields = (counts, token_ids, positions, slots, drawn + scored, query_starts, page_starts, pages)
        for start, values in zip(self._starts, fields, strict=True):
            self._memory[start : start + len(values)] = values

    def trimmed(self) -> Batch:
        """The part in use."""
        whole = self.whole
        tokens, sequences, outputs = whole.counts.tolist()
        return Batch(
            whole.counts,
            whole.token_ids[:tokens],
            whole.positions[:tokens],
            whole.slots[:tokens],
            whole.output_rows[:outputs],
            whole.query_starts[: sequences + 1],
            whole.page_starts[: sequences + 1],
            whole.pages,
        )
