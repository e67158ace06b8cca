"""Paged attention in plain torch: what `Kernels.attend` means."""

import itertools
import math

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.kv_cache import LayerCache
from tokenloom_shard.kernels.operands import Attention
from tokenloom_shard.scheduler.pages import pages_for

MAX_SCORES = 2**24  # that are held at once


def attend(qkv: Tensor, cache: LayerCache, batch: Batch, attention: Attention) -> Tensor:
    heads = qkv.unflatten(1, (-1, attention.head_dim))
    queries, keys, values = heads.split([attention.heads, attention.kv_heads, attention.kv_heads], dim=1)
    if attention.head_norm is not None:
        queries = functional.rms_norm(queries, [attention.head_dim], attention.head_norm[0], attention.epsilon)
        keys = functional.rms_norm(keys, [attention.head_dim], attention.head_norm[1], attention.epsilon)
    if attention.rotary.numel():
        rotary = _rotary_rows(batch, attention)[:, None]
        queries = _rotate(queries, rotary)
        keys = _rotate(keys, rotary)
    _store(cache, batch, keys, values)

    attended = torch.empty_like(queries)
    for sequence, (start, end) in enumerate(itertools.pairwise(batch.query_starts.tolist())):
        length = int(batch.positions[end - 1]) + 1
        first_key = max(0, int(batch.positions[start]) + 1 - attention.window) if attention.window else 0
        keys, values = _load(cache, batch, sequence, first_key // PAGE_SIZE, length)
        rows_at_once = max(1, MAX_SCORES // (length * attention.heads))
        for first in range(start, end, rows_at_once):
            rows = slice(first, min(first + rows_at_once, end))
            weights = _weigh_keys(queries[rows], keys, batch.positions[rows], batch.last_visible[rows], attention)
            attended[rows] = (weights @ values).flatten(0, 1).transpose(0, 1)
    return attended.flatten(1)


def _rotary_rows(batch: Batch, attention: Attention) -> Tensor:
    """Give each token's cosines and sines."""
    if attention.axes is None:
        return attention.rotary[batch.position_ids]
    ids = torch.stack([batch.position_ids, batch.height_ids, batch.width_ids], 1)
    return attention.rotary.gather(0, ids[:, attention.axes.repeat(2)].long())


def _rotate(heads: Tensor, rotary: Tensor) -> Tensor:
    cos, sin = rotary.chunk(2, dim=-1)
    low, high, rest = heads.tensor_split([cos.shape[-1], rotary.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)


def _find_frames(cache: LayerCache, batch: Batch, sequences: Tensor | int, pages: Tensor) -> Tensor:
    starts = batch.table_starts[cache.group, sequences]
    return batch.page_tables[starts + pages * cache.frames_per_page + cache.frame_offset]


def _store(cache: LayerCache, batch: Batch, keys: Tensor, values: Tensor) -> None:
    frames = _find_frames(cache, batch, batch.sequence_indices, batch.positions // PAGE_SIZE)
    cache.frames[frames, :, :, batch.positions % PAGE_SIZE] = torch.stack([keys, values], 2).to(cache.frames.dtype)


def _load(cache: LayerCache, batch: Batch, sequence: int, first_page: int, length: int) -> tuple[Tensor, Tensor]:
    """Give a sequence's keys and values, each [kv heads, 1, length, head_dim]. Before `first_page` they are zeros."""
    held = torch.arange(first_page, pages_for(length), device=cache.frames.device)
    pages = cache.frames[_find_frames(cache, batch, sequence, held)]
    if first_page:
        pages = torch.cat([pages.new_zeros(first_page, *pages.shape[1:]), pages])
    keys, values = pages.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, None, :length].float()
    return keys, values


def _weigh_keys(queries: Tensor, keys: Tensor, positions: Tensor, last_visible: Tensor, attention: Attention) -> Tensor:
    """Give the softmax of the scores, as [kv heads, query heads of each, queries, keys]."""
    key_positions = torch.arange(keys.shape[2], device=keys.device)
    distances = positions[:, None] - key_positions
    scores = queries.transpose(0, 1).unflatten(0, (attention.kv_heads, -1)) @ keys.mT * attention.scale
    if attention.cap:
        scores = (scores / attention.cap).tanh() * attention.cap
    if attention.bias is not None:
        scores += attention.bias[:, len(attention.rotary) - distances].view_as(scores)
    is_visible = key_positions <= last_visible[:, None]
    if attention.window:
        is_visible &= distances < attention.window
    weights: Tensor = scores.where(is_visible, -math.inf).softmax(3)
    return weights
