"""Paged attention in plain torch."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands.attention import Attention
from tokenloom_shard.kernels.reference.base import BaseKernels
from tokenloom_shard.kernels.reference.cache_codes import from_codes, part_bytes, split_part, spread_outliers, to_codes
from tokenloom_shard.scheduler.pages import pages_for

MAX_SCORES = 2**24  # that are held at once


class AttentionKernels(BaseKernels):
    """Lays out the KV cache, and attends over it."""

    def page_shape(self, attention: Attention) -> tuple[int, ...]:
        """Give the shape of a frame: one layer's keys and values for one page of tokens."""
        if attention.has_codes:
            return (attention.kv_heads, 2, part_bytes(attention.head_dim) // self.dtype.itemsize)
        return (attention.kv_heads, 2, PAGE_SIZE, attention.head_dim)

    def new_cache(self, attention: Attention, num_pages: int) -> Tensor:
        """Allocate so many frames. They may hold anything, and on a CPU take memory only once they are written."""
        return self.device.allocate((num_pages, *self.page_shape(attention)), self.dtype)

    def attend(self, qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
        """Norm and rotate queries and keys, store keys and values, and attend over the cache. May overwrite `qkv`."""
        head_dim = attention.head_dim
        queries_and_gates = qkv[:, : attention.keys_start].unflatten(1, (attention.heads, -1))
        queries = _norm_and_rotate(queries_and_gates[..., :head_dim], 0, batch, attention)
        if attention.query_scales is not None:
            queries = queries * attention.query_scales[batch.positions, None, None]
        if attention.projections != "q":
            _store(qkv, cache, batch, attention)

        last_visible = attention.last_visible(batch)
        attended = torch.empty_like(queries)
        for sequence, (start, end) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
            length = int(batch.positions[end - 1]) + 1
            first_key = max(0, int(batch.positions[start]) + 1 - attention.window) if attention.window else 0
            keys, values = _load(cache, batch, sequence, first_key // PAGE_SIZE, length, attention)
            rows_at_once = max(1, MAX_SCORES // (length * attention.heads))
            for first in range(start, end, rows_at_once):
                rows = slice(first, min(first + rows_at_once, end))
                weights = weigh_keys(queries[rows], keys, batch.positions[rows], last_visible[rows], attention)
                attended[rows] = (weights @ values).flatten(0, 1).transpose(0, 1)
        if attention.is_gated:
            attended *= queries_and_gates[..., head_dim:].sigmoid()
        return attended.flatten(1)


def _norm_and_rotate(heads: Tensor, row_of_gains: int, batch: Batch, attention: Attention) -> Tensor:
    if attention.head_norm is not None:
        heads = functional.rms_norm(heads, [attention.head_dim], attention.head_norm[row_of_gains], attention.epsilon)
    if attention.rotary.numel():
        heads = rotate(heads, _rotary_rows(batch, attention)[:, None], attention.pair_distance)
    return spread_outliers(heads) if attention.has_codes else heads


def _rotary_rows(batch: Batch, attention: Attention) -> Tensor:
    """Give each token's cosines and sines."""
    if attention.axes is None:
        return attention.rotary[batch.position_ids]
    ids = torch.stack([batch.position_ids, batch.height_ids, batch.width_ids], 1)
    return attention.rotary.gather(0, ids[:, attention.axes.repeat(2)].long())


def rotate(heads: Tensor, rotary: Tensor, pair_distance: int) -> Tensor:
    cos, sin = rotary.chunk(2, dim=-1)
    pairs = cos.shape[-1]
    low, between, high, rest = heads.tensor_split([pairs, pair_distance, pair_distance + pairs], dim=-1)
    return torch.cat([low * cos - high * sin, between, high * cos + low * sin, rest], dim=-1)


def find_frames(cache: LayerCache, batch: Batch, sequences: Tensor | int, pages: Tensor) -> Tensor:
    starts = batch.table_starts[cache.group, sequences]
    return batch.page_tables[starts + pages * cache.frames_per_page + cache.frame_offset]


def _store(qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> None:
    shape = (attention.kv_heads, attention.head_dim)
    keys = qkv.narrow(1, attention.keys_start, math.prod(shape)).unflatten(1, shape)
    keys = _norm_and_rotate(keys, 1, batch, attention)
    values = qkv[:, attention.values_start :].unflatten(1, shape)
    if attention.norms_values:
        values = functional.rms_norm(values, [attention.head_dim], None, attention.epsilon)
    frames = find_frames(cache, batch, batch.sequence_indices, batch.positions // PAGE_SIZE)
    places = (frames, slice(None), slice(None), batch.positions % PAGE_SIZE)
    heads = torch.stack([keys, values], 2)
    if attention.has_codes:
        codes, scales = split_part(cache.frames, attention.head_dim)
        codes[places], scales[places] = to_codes(heads, attention.cache_dtype)
    else:
        cache.frames[places] = heads.to(cache.frames.dtype)


def _load(
    cache: LayerCache, batch: Batch, sequence: int, first_page: int, length: int, attention: Attention
) -> tuple[Tensor, Tensor]:
    """Give a sequence's keys and values, each [kv heads, 1, length, head_dim]. Before `first_page` they are zeros."""
    held = torch.arange(first_page, pages_for(length), device=cache.frames.device)
    pages = cache.frames[find_frames(cache, batch, sequence, held)]
    if attention.has_codes:
        pages = from_codes(*split_part(pages, attention.head_dim), attention.cache_dtype)
    if first_page:
        pages = torch.cat([pages.new_zeros(first_page, *pages.shape[1:]), pages])
    keys, values = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, None, :length].float()
    return keys, values


def weigh_keys(queries: Tensor, keys: Tensor, positions: Tensor, last_visible: Tensor, attention: Attention) -> Tensor:
    """Give the softmax of the scores, as [kv heads, query heads of each, queries, keys]."""
    key_positions = torch.arange(keys.shape[2], device=keys.device)
    distances = positions[:, None] - key_positions
    scores: Tensor = queries.transpose(0, 1).unflatten(0, (attention.kv_heads, -1)) @ keys.mT * attention.scale
    if attention.cap:
        scores = (scores / attention.cap).tanh() * attention.cap
    if attention.bias is not None:
        scores += attention.bias[:, len(attention.rotary) - distances].view_as(scores)
    is_visible = key_positions <= last_visible[:, None]
    if attention.window:
        is_visible &= distances < attention.window
    scores = scores.where(is_visible, -math.inf)
    if attention.sinks is None:
        return scores.softmax(3)
    sinks = attention.sinks.view(attention.kv_heads, -1, 1, 1).expand_as(scores[..., :1])
    return torch.cat([scores, sinks], 3).softmax(3)[..., :-1]
