"""How each kind of network takes a prompt: its embeddings, its position ids, and which tokens see each other."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tokenloom_proto.errors import InvalidRequest
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.checkpoint.config import ModelConfig
from tokenloom_shard.scheduler.transcript import EmbeddingSpan, PromptLayout

POSITION_IDS = 0  # the rows of a layout's coordinates
ROTARY_ROWS = slice(0, 3)  # position, height and width ids
LAST_VISIBLE = 3


def read_layout(request: pb.Sequence, hidden_size: int, num_deepstack_layers: int = 0) -> PromptLayout:
    """Give the layout that the request itself describes, without coordinates."""
    embeddings = []
    bidirectional_spans = []
    for given in request.embeddings:
        rows = np.frombuffer(given.values, "<f4").reshape(-1, hidden_size)
        if num_deepstack_layers:
            rows = _with_deepstack(rows, given.deepstack, num_deepstack_layers * hidden_size)
        if not np.isfinite(rows).all():
            raise InvalidRequest("must have only finite numbers, and no NaN", "embeddings")
        span = EmbeddingSpan(given.start, rows)
        embeddings.append(span)
        if given.bidirectional:
            bidirectional_spans.append(range(span.start, span.end))
    return PromptLayout(len(request.prompt_ids), tuple(embeddings), tuple(bidirectional_spans))


def decoder_layout(request: pb.Sequence, max_new_tokens: int, config: ModelConfig, context_length: int) -> PromptLayout:
    layout = read_layout(request, config.hidden_size, config.num_deepstack_layers)
    rope = config.ropes["full_attention"]
    has_offsets = any(span.offsets for span in request.embeddings)
    if has_offsets and not rope.mrope_section:
        raise InvalidRequest("are for a model that places tokens in three dimensions", "embeddings.offsets")
    if any(max(span.offsets, default=0) >= context_length for span in request.embeddings):
        raise InvalidRequest(f"must be below the context of {context_length}", "embeddings.offsets")

    spans = layout.bidirectional_spans if config.is_causal else (range(layout.num_prompt),)
    short_context = rope.original_max_position_embeddings
    may_grow_long = rope.rope_type == "longrope" and layout.num_prompt + max_new_tokens > short_context
    if not (has_offsets or spans or may_grow_long):
        return layout

    coordinates = _coordinates(request, spans)
    room = context_length - int(coordinates[POSITION_IDS, -1])  # a long video takes more position ids than tokens
    if room < max_new_tokens and room <= len(request.generated_ids):
        raise InvalidRequest(f"place tokens past the context of {context_length}", "embeddings.offsets")
    return replace(
        layout,
        bidirectional_spans=spans,
        coordinates=coordinates,
        long_after=short_context if may_grow_long else math.inf,
        most_new_tokens=room if room < max_new_tokens else None,
    )


def encoder_layout(request: pb.Sequence, config: ModelConfig) -> PromptLayout:
    """Lay out an input that an encoder sees all at once. Its table of positions has the second segment's rows last."""
    num_tokens = len(request.prompt_ids)
    position_ids = np.arange(num_tokens)
    if config.first_position:  # padding has a position of its own, also in the middle of a text
        padding_id = config.first_position - 1
        is_counted = np.array(request.prompt_ids) != padding_id
        position_ids = np.where(is_counted, padding_id + is_counted.cumsum(), padding_id)
    if config.type_vocab_size > 1 and request.pooling.second_segment:
        position_ids[request.pooling.second_segment :] += config.max_position_embeddings

    spans = (range(num_tokens),)
    coordinates = _coordinates(request, spans)
    coordinates[POSITION_IDS, :num_tokens] = position_ids
    return PromptLayout(num_tokens, bidirectional_spans=spans, coordinates=coordinates)


def _with_deepstack(rows: NDArray[np.float32], deepstack: bytes, width: int) -> NDArray[np.float32]:
    """Widen each row by what the first layers add to it. That is zeros for embeddings that come without."""
    if not deepstack:
        return np.pad(rows, [(0, 0), (0, width)])
    return np.hstack([rows, np.frombuffer(deepstack, "<f4").reshape(len(rows), width)])


def _coordinates(request: pb.Sequence, bidirectional_spans: tuple[range, ...]) -> NDArray[np.int32]:
    """Give a layout's coordinates. Text after an image counts on from the highest id that the image took."""
    coordinates = np.tile(np.arange(len(request.prompt_ids) + 1, dtype=np.int32), (4, 1))
    for span in request.embeddings:
        if span.offsets:
            offsets = np.array(span.offsets, np.int64).reshape(-1, 3).T
            num_rows = offsets.shape[1]
            end = span.start + num_rows
            coordinates[ROTARY_ROWS, span.start : end] = coordinates[POSITION_IDS, span.start] + offsets
            coordinates[ROTARY_ROWS, end:] += offsets.max() + 1 - num_rows
    for positions in bidirectional_spans:
        coordinates[LAST_VISIBLE, positions.start : positions.stop] = positions.stop - 1
    return coordinates
