"""A step's input to the model: all its sequences end to end, in one flat buffer that never moves."""

from array import array
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.scheduler.pages import PAGE_SIZE, pages_for
from tokenloom_shard.scheduler.planner import Chunk
from tokenloom_shard.scheduler.sequence import Sequence

NO_TOKEN = 2**31 - 1
PADDINGS = (None, *[0] * 6, -1, 0, None, 0, -1, -1, None, None)  # of the fields of `Batch`


class Counts(NamedTuple):
    tokens: int
    sequences: int
    outputs: int  # rows whose final state is needed
    draws: int  # the first of those, from which a token is drawn
    scored: int  # the next of those, which score a prompt's tokens
    pages: int
    embedded: int  # spans of rows
    adapted: int  # tokens that have an adapter


@dataclass(frozen=True)
class Batch:
    """Views of int32. They may reach past what is in use, where tokens have slot -1 and sequences have no tokens."""

    counts: Tensor  # as in `Counts`
    token_ids: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    places: Tensor  # [tokens]: the row of the rotary table, or of an encoder's position and segment embeddings
    heights: Tensor  # [tokens]: two more rows of the rotary table, which differ within an image
    widths: Tensor
    horizons: Tensor  # [tokens]: the last position that each one sees
    slots: Tensor  # [tokens]: page * PAGE_SIZE + offset, where the token's key and value go
    output_rows: Tensor  # [outputs]: into the tokens
    query_starts: Tensor  # [sequences + 1]: into the tokens
    page_starts: Tensor  # [sequences + 1]: into `pages`
    adapters: Tensor  # [tokens]: the slot of each one's adapter, or -1
    output_adapters: Tensor  # [outputs]: the same
    serials: Tensor  # [slots]: the adapter that each is to hold
    pages: Tensor  # every sequence's pages, end to end
    embeddings: Tensor  # float32 [tokens, hidden]: zeros, or what stands in for a token whose id is NO_TOKEN
    may_adapt: bool = False


class BatchBuffer:
    """Filled on rank 0's host, sent to the other ranks as it is, and uploaded to each device."""

    def __init__(self, limits: pb.Limits, hidden_size: int, device: Device) -> None:
        sequences = limits.max_batch_size
        tokens = limits.max_batch_prefill_tokens + sequences
        pages = sequences * pages_for(limits.max_total_tokens)
        slots = limits.max_batch_adapters
        sizes = [len(Counts._fields), *[tokens] * 8, sequences + 1, sequences + 1, tokens, tokens, slots, pages]
        self._device = device
        self._host = torch.zeros(sum(sizes), dtype=torch.int32)
        self._fields = [field.numpy().data for field in self._host.split(sizes)]  # numpy takes longer to slice
        self._paddings = {value: memoryview(array("i", [value]) * tokens) for value in (0, -1)}
        self._used = sizes  # of each field, by the last step; what follows is padding already
        self.head, self._pages = self._host[:-pages], self._host[-pages:]
        self._data = self._host.to(device.torch)
        self._embedded: list[tuple[int, Tensor]] = []  # by first row
        self._has_old_embeddings = False
        fields = dict(zip(Batch.__dataclass_fields__, self._data.split(sizes), strict=False))
        embeddings = device.allocate((tokens, hidden_size), torch.float32).zero_()
        self.whole = Batch(**fields, embeddings=embeddings, may_adapt=slots > 0)
        self.fill([], {}, [])
        self.upload()

    @property
    def counts(self) -> Counts:
        return Counts(*self._fields[0].tolist())

    @property
    def serials(self) -> list[int]:
        return list(self._fields[-2])

    @property
    def tail(self) -> Tensor:
        """What follows `head`, which says how long it is."""
        return self._pages[: self.counts.pages]

    def fill(self, chunks: list[Chunk], last_draws: Mapping[Sequence, int], serials: list[int]) -> None:
        """A token that is still on the device is written as -1 - its row in the last step's draws."""
        token_ids, positions, slots, drawn, scored, hidden, pages = [array("i") for _ in range(7)]
        self.chunks, self._embedded = chunks, []
        query_starts, page_starts, row = array("i", [0]), array("i", [0]), 0
        for chunk in chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            own_pages, shift = sequence.pages, row - start  # from a position to its row
            row = end + shift
            if chunk.scored:
                scored.extend(range(chunk.scored.start + shift - 1, chunk.scored.stop + shift - 1))
            if chunk.hidden:
                rest = range(chunk.hidden.start, chunk.hidden.stop - chunk.draws)
                hidden.extend([i + shift for i in rest if i + 1 not in chunk.scored])
            token_ids += sequence.tokens[start:end]
            if end > len(sequence.tokens):
                token_ids.extend(chunk.drafts or [-1 - last_draws[sequence]])
            for first, rows in sequence.embeddings_within(start, end) if sequence.embeddings else ():
                low, high = max(first, start), min(first + len(rows), end)
                token_ids[low + shift : high + shift] = array("i", [NO_TOKEN]) * (high - low)
                self._embedded.append((low + shift, torch.tensor(rows[low - first : high - first])))
            for position in range(start, end):
                positions.append(position)
                slots.append(own_pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE)
                if position >= end - chunk.draws:
                    drawn.append(position + shift)
            pages += own_pages[: pages_for(end)]
            query_starts.append(row)
            page_starts.append(len(pages))
        outputs = self.output_rows = drawn + scored + hidden
        adapters = array("i")
        for chunk in chunks if serials else ():
            serial = chunk.sequence.adapter_serial
            adapters.extend([serials.index(serial) if serial else -1] * (chunk.end - chunk.start))
        counted: list[Sized] = [token_ids, chunks, outputs, drawn, scored, pages, self._embedded]
        counts = array("i", [*map(len, counted), len(adapters) - adapters.count(-1)])
        adapting = (adapters, array("i", [adapters[row] for row in outputs] if adapters else []), array("i", serials))
        query_starts += array("i", [row]) * (len(self._fields[9]) - len(query_starts))
        values = (counts, token_ids, *[positions] * 5, slots, outputs, query_starts, page_starts, *adapting, pages)
        sizes = list(map(len, values))
        for field, used, size, old_size, padding in zip(self._fields, values, sizes, self._used, PADDINGS, strict=True):
            field[:size] = used
            if size < old_size and padding is not None:
                field[size:old_size] = self._paddings[padding][: old_size - size]
        self._used = sizes
        for chunk, row in zip(chunks, query_starts, strict=False):
            if chunk.sequence.layout is not None:
                for field, used in zip(
                    self._fields[3:7], chunk.sequence.layout_of(chunk.start, chunk.end), strict=True
                ):
                    field[row : row + len(used)] = used.copy().data

    def upload(self) -> None:
        if self._data is not self._host:
            size = len(self.head) + self.counts.pages
            self._device.upload_to(self._data[:size], self._host[:size])
        if self._has_old_embeddings:
            self.whole.embeddings.zero_()
        self._has_old_embeddings = bool(self.counts.embedded)
        for row, values in self._embedded:
            self._device.upload_to(self.whole.embeddings[row : row + len(values)], values)

    def trimmed(self) -> Batch:
        """The part in use."""
        return self.view(*self.counts[:3], self.counts.adapted > 0)

    def view(self, tokens: int, sequences: int, outputs: int, may_adapt: bool) -> Batch:
        whole = self.whole
        return Batch(
            whole.counts,
            whole.token_ids[:tokens],
            whole.positions[:tokens],
            whole.places[:tokens],
            whole.heights[:tokens],
            whole.widths[:tokens],
            whole.horizons[:tokens],
            whole.slots[:tokens],
            whole.output_rows[:outputs],
            whole.query_starts[: sequences + 1],
            whole.page_starts[: sequences + 1],
            whole.adapters[:tokens],
            whole.output_adapters[:outputs],
            whole.serials,
            whole.pages,
            whole.embeddings[:tokens],
            may_adapt,
        )
