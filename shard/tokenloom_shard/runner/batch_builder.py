"""Lays a step's chunks end to end, as the fields of a `Batch`."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tokenloom_shard.kernels.batch import NO_TOKEN, BatchBuffer, Counts
from tokenloom_shard.scheduler.chunk import Chunk
from tokenloom_shard.scheduler.pages import pages_for
from tokenloom_shard.scheduler.transcript import Transcript

COORDINATE_FIELDS = ("position_ids", "height_ids", "width_ids", "last_visible")  # the rows of a layout's coordinates
STATE_FIELDS = ("state_sources", "state_targets", "state_starts", "state_ends")
NO_STATES = dict.fromkeys(STATE_FIELDS, array("i"))


def write_batch(
    buffer: BatchBuffer, chunks: list[Chunk], last_rows: Mapping[Transcript, int], slot_serials: list[int]
) -> "array[int]":
    """Write the step into the buffer, and give its output rows.

    `last_rows` has each sequence's row among the last step's draws. A token that only the device knows yet is written
    as -1 minus that row. `slot_serials` says which adapter each slot is to hold, and is empty if no chunk has one.
    """
    token_ids = array("i")
    sequence_indices = array("i")
    positions = array("i")
    query_starts = array("i", [0])
    embeddings: list[tuple[int, Tensor]] = []
    for index, chunk in enumerate(chunks):
        first_row = len(token_ids)
        tokens = chunk.transcript.tokens
        token_ids += tokens[chunk.start : chunk.end]
        if chunk.end > len(tokens):
            token_ids.extend(chunk.drafts or [-1 - last_rows[chunk.transcript]])
        if chunk.transcript.layout.embeddings:
            embeddings += _replace_placeholders(chunk, token_ids, first_row)
        sequence_indices.fromlist([index] * (chunk.end - chunk.start))
        positions.extend(range(chunk.start, chunk.end))
        query_starts.append(len(token_ids))

    drawn, scored, hidden = _output_rows(chunks, query_starts)
    output_rows = drawn + scored + hidden
    table_starts, page_tables = _page_tables(chunks)
    states = _state_moves(chunks, page_tables)
    adapters = _adapter_slots(chunks, slot_serials)
    counts = Counts(
        tokens=len(token_ids),
        sequences=len(chunks),
        outputs=len(output_rows),
        draws=len(drawn),
        scored=len(scored),
        table_entries=len(page_tables),
        embedded=len(embeddings),
        adapted=len(adapters) - adapters.count(-1),
    )
    values = {
        "token_ids": token_ids,
        "sequence_indices": sequence_indices,
        "positions": positions,
        **_coordinates(chunks, positions, query_starts),
        "output_rows": output_rows,
        "query_starts": query_starts,
        "adapters": adapters,
        "output_adapters": array("i", [adapters[row] for row in output_rows]) if adapters else adapters,
        "serials": array("i", slot_serials),
        "table_starts": table_starts,
        **states,
        "page_tables": page_tables,
    }
    buffer.write(counts, values, embeddings)
    return output_rows


def _replace_placeholders(chunk: Chunk, token_ids: "array[int]", first_row: int) -> list[tuple[int, Tensor]]:
    """Blank out the chunk's tokens that embeddings stand in for, and give those embeddings with their first rows."""
    embeddings = []
    for span in chunk.transcript.layout.embeddings_within(chunk.start, chunk.end):
        start = max(span.start, chunk.start)
        end = min(span.end, chunk.end)
        row = first_row + start - chunk.start
        token_ids[row : row + end - start] = array("i", [NO_TOKEN]) * (end - start)
        embeddings.append((row, torch.tensor(span.rows[start - span.start : end - span.start])))
    return embeddings


def _output_rows(chunks: list[Chunk], query_starts: "array[int]") -> "tuple[array[int], array[int], array[int]]":
    """List the rows to draw from, those that score a prompt, and those needed only for their hidden states."""
    drawn = array("i")
    scored = array("i")
    hidden = array("i")
    for chunk, first_row in zip(chunks, query_starts, strict=False):
        shift = first_row - chunk.start  # from a position to its row
        first_drawn = chunk.end - chunk.num_draws
        drawn.extend(range(first_drawn + shift, chunk.end + shift))
        if chunk.scored:  # a token is scored by the logits of the one before it
            scored.extend(range(chunk.scored.start - 1 + shift, chunk.scored.stop - 1 + shift))
        if chunk.hidden:
            undrawn = range(chunk.hidden.start, min(chunk.hidden.stop, first_drawn))
            hidden.extend([position + shift for position in undrawn if position + 1 not in chunk.scored])
    return drawn, scored, hidden


def _page_tables(chunks: list[Chunk]) -> "tuple[array[int], array[int]]":
    """Join the parts of the page tables that the chunks read, group by group. Give where each starts, and the whole."""
    starts = array("i")
    entries = array("i")
    for group in range(len(chunks[0].page_tables)):
        for chunk in chunks:
            table = chunk.page_tables[group]
            first_page = table.retention.first_page(chunk.start)
            starts.append(len(entries) - first_page * table.frames_per_page)  # where its page 0 would be
            entries += table.frames_between(first_page, pages_for(chunk.end))
    return starts, entries


def _state_moves(chunks: list[Chunk], entries: "array[int]") -> "dict[str, array[int]]":
    """Give the four fields for recurrent state, and add the frames that they point to to the page tables' entries."""
    if not chunks[0].state:
        return NO_STATES
    rows = []
    for chunk in chunks:
        move = chunk.state
        assert move
        source = len(entries)
        entries += move.source
        if move.target is not move.source:
            entries += move.target
        rows.append((source, len(entries) - len(move.target), move.start, move.end))
    return {name: array("i", column) for name, column in zip(STATE_FIELDS, zip(*rows, strict=True), strict=True)}


def _coordinates(chunks: list[Chunk], positions: "array[int]", query_starts: "array[int]") -> "dict[str, array[int]]":
    """Give the four fields that equal `positions` for plain text."""
    laid_out = [
        (chunk, first_row)
        for chunk, first_row in zip(chunks, query_starts, strict=False)
        if chunk.transcript.layout.coordinates is not None
    ]
    if not laid_out:
        return dict.fromkeys(COORDINATE_FIELDS, positions)
    rows = np.tile(np.frombuffer(positions, np.int32), (len(COORDINATE_FIELDS), 1))
    for chunk, first_row in laid_out:
        rows[:, first_row : first_row + chunk.num_tokens] = chunk.transcript.coordinates(chunk.start, chunk.end)
    return {name: array("i", values.tobytes()) for name, values in zip(COORDINATE_FIELDS, rows, strict=True)}


def _adapter_slots(chunks: list[Chunk], slot_serials: list[int]) -> "array[int]":
    """Give the slot of each token's adapter, or -1. If no token has one, give nothing."""
    slots = array("i")
    if slot_serials:
        for chunk in chunks:
            slot = slot_serials.index(chunk.adapter_serial) if chunk.adapter_serial else -1
            slots.fromlist([slot] * chunk.num_tokens)
    return slots
