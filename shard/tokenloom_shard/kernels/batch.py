"""A step's input to the model: all its sequences end to end, in one flat buffer that never moves."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum, auto
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.hardware.device import Device
from tokenloom_shard.scheduler.cache_layout import most_step_tokens

NO_TOKEN = 2**31 - 1  # the id of a token for which an embedding stands in

CountName = Literal["tokens", "sequences", "outputs", "draws", "scored", "table_entries", "embedded", "adapted"]


class Counts(NamedTuple):
    """Says how much of each thing a step has."""

    tokens: int = 0
    sequences: int = 0
    outputs: int = 0  # rows whose final state is needed
    draws: int = 0  # the first of those, from which a token is drawn
    scored: int = 0  # the next of those, which score a prompt's tokens
    table_entries: int = 0  # in all page tables together
    embedded: int = 0  # spans of rows for which embeddings stand in
    adapted: int = 0  # tokens that have an adapter


class FieldSize(IntEnum):
    """Says what a field of the batch has one number for."""

    COUNTS = auto()
    TOKENS = auto()
    OUTPUTS = auto()
    SEQUENCES = auto()
    SEQUENCE_EDGES = auto()  # one more than there are sequences; the padding repeats the last number
    GROUPS_BY_SEQUENCES = auto()  # a row for each cache group, as long as the most sequences that a step can have
    ADAPTER_SLOTS = auto()
    TABLE_ENTRIES = auto()


def _int32(size: FieldSize, padding: int | None = None) -> dict[str, object]:
    """Describe a field that lies in the buffer. With no `padding`, nothing reads past the part in use."""
    return {"size": size, "padding": padding}


@dataclass(frozen=True)
class Batch:
    """The tensors that a model reads in one step. This is the one table of them, from which `BatchBuffer` is laid out.

    They may reach past what is in use. The tokens there belong to no sequence, and the sequences have no tokens.
    """

    counts: Tensor = field(metadata=_int32(FieldSize.COUNTS))
    token_ids: Tensor = field(metadata=_int32(FieldSize.TOKENS, padding=0))
    # Which of the batch's sequences each token belongs to.
    sequence_indices: Tensor = field(metadata=_int32(FieldSize.TOKENS, padding=-1))
    # How many tokens of its sequence come before each token.
    positions: Tensor = field(metadata=_int32(FieldSize.TOKENS, padding=0))
    # Each token's row of the rotary table, or of an encoder's position and segment embeddings.
    position_ids: Tensor = field(metadata=_int32(FieldSize.TOKENS, padding=0))
    # Two more rows of the rotary table, which differ from `position_ids` within an image.
    height_ids: Tensor = field(metadata=_int32(FieldSize.TOKENS, padding=0))
    width_ids: Tensor = field(metadata=_int32(FieldSize.TOKENS, padding=0))
    # The last position that each token attends to. It is the token's own, except in a bidirectional span.
    last_visible: Tensor = field(metadata=_int32(FieldSize.TOKENS, padding=0))
    # The tokens whose final state is needed.
    output_rows: Tensor = field(metadata=_int32(FieldSize.OUTPUTS, padding=0))
    # Where each sequence's tokens start, and where the last one's end.
    query_starts: Tensor = field(metadata=_int32(FieldSize.SEQUENCE_EDGES))
    # The slot of each token's adapter, or -1. Then the same for each output row.
    adapters: Tensor = field(metadata=_int32(FieldSize.TOKENS, padding=-1))
    output_adapters: Tensor = field(metadata=_int32(FieldSize.OUTPUTS, padding=-1))
    # The serial number of the adapter that each slot is to hold.
    serials: Tensor = field(metadata=_int32(FieldSize.ADAPTER_SLOTS))
    # Where in `page_tables` each sequence's page 0 is, or would be if the table had it. See `LayerCache`.
    table_starts: Tensor = field(metadata=_int32(FieldSize.GROUPS_BY_SEQUENCES))
    # Where in `page_tables` the frames are from which each sequence's recurrent state is read, and to which it is
    # written. Then the positions at which it stands in each; at 0 it is zeros, and is not read. See `LayerState`.
    state_sources: Tensor = field(metadata=_int32(FieldSize.SEQUENCES, padding=0))
    state_targets: Tensor = field(metadata=_int32(FieldSize.SEQUENCES, padding=0))
    state_starts: Tensor = field(metadata=_int32(FieldSize.SEQUENCES, padding=0))
    state_ends: Tensor = field(metadata=_int32(FieldSize.SEQUENCES, padding=0))
    # All page tables, end to end. This comes last in the buffer, so that only the part in use is sent and uploaded.
    page_tables: Tensor = field(metadata=_int32(FieldSize.TABLE_ENTRIES))

    embeddings: Tensor  # float32 [tokens, hidden]: zeros, or what stands in for a token whose id is NO_TOKEN
    may_adapt: bool = False  # if not, no token has an adapter

    def count(self, name: CountName) -> Tensor:
        """Give one of the `Counts` as a view, from which a recording or a graph reads each step's own number."""
        return self.counts[Counts._fields.index(name)]


_IN_BUFFER = [each for each in fields(Batch) if each.metadata]
FIELD_SIZES: dict[str, FieldSize] = {each.name: each.metadata["size"] for each in _IN_BUFFER}


class _HostField:
    """One field's part of the host's buffer. What follows the last values written always holds the field's padding."""

    def __init__(self, memory: Tensor, size: FieldSize, padding: int | None) -> None:
        self.memory = memory.numpy().data  # numpy takes longer to slice
        self._repeats_last = size is FieldSize.SEQUENCE_EDGES
        self._padding = None if padding is None else memoryview(array("i", [padding]) * len(memory))
        self._num_used = len(memory)

    def write(self, values: "array[int]") -> None:
        count = len(values)
        self.memory[:count] = values
        if self._repeats_last:
            self.memory[count:] = values[-1:] * (len(self.memory) - count)
        elif count < self._num_used and self._padding is not None:
            self.memory[count : self._num_used] = self._padding[count : self._num_used]
        self._num_used = count


class _HostRows:
    """Does what `_HostField` does for a field with several rows, whose values come row after row without gaps."""

    def __init__(self, memory: Tensor) -> None:
        self._rows = [row.numpy().data for row in memory]

    def write(self, values: "array[int]") -> None:
        count = len(values) // len(self._rows)
        for index, row in enumerate(self._rows):
            row[:count] = values[index * count : (index + 1) * count]


class BatchBuffer:
    """Owns the memory of every step's `Batch`, which never moves, so that recordings and graphs can point into it.

    It is written on rank 0's host, sent to the other ranks as it is (`head`, then `tail`), and uploaded to each device.
    """

    def __init__(
        self, limits: pb.Limits, hidden_size: int, device: Device, num_groups: int, most_table_entries: int
    ) -> None:
        most_sequences = limits.max_batch_size
        most_tokens = most_step_tokens(limits)
        capacities = {
            FieldSize.COUNTS: len(Counts._fields),
            FieldSize.TOKENS: most_tokens,
            FieldSize.OUTPUTS: most_tokens,
            FieldSize.SEQUENCES: most_sequences,
            FieldSize.SEQUENCE_EDGES: most_sequences + 1,
            FieldSize.GROUPS_BY_SEQUENCES: num_groups * most_sequences,
            FieldSize.ADAPTER_SLOTS: limits.max_batch_adapters,
            FieldSize.TABLE_ENTRIES: most_table_entries,
        }
        lengths = [capacities[size] for size in FIELD_SIZES.values()]

        def split(memory: Tensor) -> dict[str, Tensor]:
            parts = dict(zip(FIELD_SIZES, memory.split(lengths), strict=True))
            for name, size in FIELD_SIZES.items():
                if size is FieldSize.GROUPS_BY_SEQUENCES:
                    parts[name] = parts[name].view(num_groups, most_sequences)
            return parts

        self._device = device
        self._host = torch.zeros(sum(lengths), dtype=torch.int32)
        self._on_device = self._host.to(device.torch)
        self.head = self._host[: len(self._host) - most_table_entries]  # all but the page tables

        on_host = split(self._host)
        self._page_tables = on_host["page_tables"]
        self._counts = on_host["counts"].numpy().data
        self._serials = on_host["serials"].numpy().data
        self._writers: dict[str, _HostField | _HostRows] = {}
        for each in _IN_BUFFER:
            memory = on_host[each.name]
            if memory.dim() > 1:
                self._writers[each.name] = _HostRows(memory)
            elif each.name != "counts":
                self._writers[each.name] = _HostField(memory, **each.metadata)

        self._embeddings: Sequence[tuple[int, Tensor]] = []
        self._has_old_embeddings = False
        embeddings = device.allocate((most_tokens, hidden_size), torch.float32).zero_()
        self.whole = Batch(**split(self._on_device), embeddings=embeddings, may_adapt=limits.max_batch_adapters > 0)
        self.clear()
        self.upload()

    @property
    def counts(self) -> Counts:
        return Counts(*self._counts.tolist())

    @property
    def serials(self) -> list[int]:
        return list(self._serials)

    @property
    def tail(self) -> Tensor:
        """The page tables that are in use. They follow `head`, which says how long they are."""
        return self._page_tables[: self.counts.table_entries]

    def write(
        self, counts: Counts, values: Mapping[str, "array[int]"], embeddings: Sequence[tuple[int, Tensor]] = ()
    ) -> None:
        """Put a step into the host's buffer.

        `values` has the part in use of every int32 field of `Batch` but `counts`, by name. `table_starts` has one
        number for each of the step's sequences in the first group, then in the second, and so on. The three fields for
        adapters may be empty if no token has one, and the four for state if the model has none. `embeddings` are spans
        of rows, each with the index of its first.
        """
        self._counts[:] = array("i", counts)
        for name, writer in self._writers.items():
            writer.write(values[name])
        self._embeddings = embeddings

    def clear(self) -> None:
        """Write a step that has no tokens."""
        values = dict.fromkeys(self._writers, array("i"))
        self.write(Counts(), values | {"query_starts": array("i", [0])})

    def upload(self) -> None:
        counts = self.counts
        if self._on_device is not self._host:
            length = len(self.head) + counts.table_entries
            self._device.upload_to(self._on_device[:length], self._host[:length])
        if self._has_old_embeddings:
            self.whole.embeddings.zero_()
        self._has_old_embeddings = counts.embedded > 0
        for first_row, rows in self._embeddings:
            self._device.upload_to(self.whole.embeddings[first_row : first_row + len(rows)], rows)

    def trimmed(self) -> Batch:
        """Give the part of the batch that is in use."""
        counts = self.counts
        return self.view(counts.tokens, counts.sequences, counts.outputs, may_adapt=counts.adapted > 0)

    def view(self, tokens: int, sequences: int, outputs: int, may_adapt: bool) -> Batch:
        """Give the batch with room for so many tokens, sequences and output rows. Other fields keep their length."""
        lengths = {
            FieldSize.TOKENS: tokens,
            FieldSize.OUTPUTS: outputs,
            FieldSize.SEQUENCES: sequences,
            FieldSize.SEQUENCE_EDGES: sequences + 1,
        }
        parts = dict(vars(self.whole))
        for name, size in FIELD_SIZES.items():
            if size in lengths:
                parts[name] = parts[name][: lengths[size]]
        parts["embeddings"] = parts["embeddings"][:tokens]
        parts["may_adapt"] = may_adapt
        return Batch(**parts)
