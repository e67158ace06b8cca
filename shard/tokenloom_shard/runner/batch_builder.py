"""Turns a step's chunks into the batch's numbers."""

from array import array
from collections.abc import Mapping

import torch

from tokenloom_shard.kernels.batch import NO_TOKEN, BatchBuffer, Counts
from tokenloom_shard.scheduler.pages import pages_for
from tokenloom_shard.scheduler.planner import Chunk
from tokenloom_shard.scheduler.sequence import Sequence

LAYOUT_FIELDS = ("position_ids", "height_ids", "width_ids", "last_visible")


def fill(
    buffer: BatchBuffer, chunks: list[Chunk], last_draws: Mapping[Sequence, int], serials: list[int]
) -> "array[int]":
    """Give the output rows. A token that is still on the device is written as -1 - its row in the last step's draws."""
    token_ids, positions, sequence_indices, drawn, scored, hidden, pages, table_starts = [array("i") for _ in range(8)]
    buffer.chunks, embedded = chunks, []
    query_starts, row = array("i", [0]), 0
    for index, chunk in enumerate(chunks):
        sequence, start, end = chunk.sequence, chunk.start, chunk.end
        shift = row - start  # from a position to its row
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
            embedded.append((low + shift, torch.tensor(rows[low - first : high - first])))
        for position in range(start, end):
            positions.append(position)
            sequence_indices.append(index)
            if position >= end - chunk.draws:
                drawn.append(position + shift)
        table_starts.append(len(pages))
        pages += sequence.pages[: pages_for(end)]
        query_starts.append(row)
    outputs = drawn + scored + hidden
    adapters = array("i")
    for chunk in chunks if serials else ():
        serial = chunk.sequence.adapter_serial
        adapters.extend([serials.index(serial) if serial else -1] * (chunk.end - chunk.start))
    layout = dict.fromkeys(LAYOUT_FIELDS, positions)
    for chunk, row in zip(chunks, query_starts, strict=False):
        if chunk.sequence.layout is not None:
            for name, used in zip(LAYOUT_FIELDS, chunk.sequence.layout_of(chunk.start, chunk.end), strict=True):
                if layout[name] is positions:
                    layout[name] = positions[:]
                layout[name][row : row + len(used)] = array("i", used.tobytes())
    counts = Counts(
        tokens=len(token_ids),
        sequences=len(chunks),
        outputs=len(outputs),
        draws=len(drawn),
        scored=len(scored),
        table_entries=len(pages),
        embedded=len(embedded),
        adapted=len(adapters) - adapters.count(-1),
    )
    values = {
        "token_ids": token_ids,
        "sequence_indices": sequence_indices,
        "positions": positions,
        **layout,
        "output_rows": outputs,
        "query_starts": query_starts,
        "adapters": adapters,
        "output_adapters": array("i", [adapters[row] for row in outputs] if adapters else []),
        "serials": array("i", serials),
        "table_starts": table_starts,
        "page_tables": pages,
    }
    buffer.write(counts, values, embedded)
    return outputs
