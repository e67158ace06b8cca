"""How layers of any shapes, and recurrent states, are packed into equal frames."""

import itertools
import math
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.shard.scheduler.support import layout_for
from tokenloom_shard.scheduler.cache_layout import StatePlace, lay_out_cache
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext, SharedCache, SlidingWindow, StateSpec


def attention(kv_heads, head_dim, window=0):
    return CacheSpec(SlidingWindow(window) if window else FullContext(), (kv_heads, 2, 32, head_dim))


def delta_rule(heads):
    return StateSpec((128 * 32,) * 4 * heads + (3 * 128,) * 3 * heads, (128,) * 6 * heads)


REAL_SHAPES = {
    "Gemma 4 31B": [attention(16, 256, 1024)] * 50 + [attention(4, 512)] * 10,
    "Gemma 4 E2B": [attention(1, 256, 512)] * 12 + [attention(1, 512)] * 3 + [SharedCache(11)] * 20,
    "Qwen3.5-0.8B": [attention(2, 256)] * 6 + [delta_rule(16)] * 18,
    "Qwen3.5-397B": [attention(2, 256)] * 15 + [delta_rule(64)] * 45,
    "DeepSeek V3": [CacheSpec(FullContext(), (32, 576))] * 61,
}


@pytest.mark.parametrize("name", REAL_SHAPES)
def test_real_shapes_waste_little(name):
    specs = REAL_SHAPES[name]
    layout = lay_out_cache(specs, itemsize=2)
    assert layout.page_bytes == sum(2 * math.prod(spec.page_shape) for spec in specs if isinstance(spec, CacheSpec))
    state_bytes = sum(4 * sum(spec.blocks) for spec in specs if isinstance(spec, StateSpec))
    assert state_bytes <= layout.state_frames * layout.frame_bytes <= 1.05 * state_bytes
    assert layout.state_frames < 256


def test_shapes_that_cannot_tile_a_frame_pad_only_one_of_a_pages_frames():
    gemma_4_26b = [attention(8, 256, 1024)] * 25 + [attention(2, 512)] * 5
    layout = lay_out_cache(gemma_4_26b, itemsize=2)
    assert layout.used_bytes == [layout.frame_bytes] * (25 + 2) + [layout.frame_bytes // 2]


@given(st.lists(st.sampled_from([0, 40, 500]), min_size=1, max_size=62))
def test_layers_of_one_shape_leave_no_padding(windows):
    layout = layout_for(windows)
    assert layout.page_bytes == len(windows) * layout_for([0]).page_bytes


def specs_for(layers, heads):
    """Each layer is a window, or None for a recurrent one, and a size for each head."""
    return [
        StateSpec((size,) * heads + (5,), (3,) * heads) if window is None else attention(heads, size, window)
        for window, size in layers
    ]


LAYERS = st.lists(st.tuples(st.sampled_from([0, 40, None]), st.sampled_from([1, 3, 8, 200])), min_size=1, max_size=9)


@given(LAYERS, st.lists(st.integers(1, 4), min_size=1, max_size=3), st.integers(0, 20))
def test_no_parts_overlap_and_ranks_agree_on_every_count(layers, heads_by_rank, most_drafts):
    ranks = [specs_for(layers, heads) for heads in heads_by_rank]
    layouts = [lay_out_cache(specs, 2, most_drafts, ranks) for specs in ranks]
    assert len({(*each.groups, each.state_frames, each.input_frames, each.replay_room) for each in layouts}) == 1

    for specs, layout in zip(ranks, layouts, strict=True):
        parts = defaultdict(list)  # by page and frame
        for spec, place in zip(specs, layout.layers, strict=True):
            if isinstance(place, StatePlace):
                sizes = [*spec.blocks, *(row * layout.replay_room for row in spec.input_blocks)]
                for (frame, offset), floats in zip(place.blocks + place.input_blocks, sizes, strict=True):
                    assert frame < layout.state_frames + layout.input_frames
                    parts["state", frame].append((offset, offset + 4 * floats))
            else:
                assert layout.groups[place.group].retention == spec.retention
                assert place.frame_offset < layout.groups[place.group].frames_per_page
                end = place.offset + 2 * math.prod(spec.page_shape)
                parts[place.group, place.frame_offset].append((place.offset, end))
        for spans in parts.values():
            edges = list(itertools.chain(*sorted(spans), [layout.frame_bytes]))
            assert edges == sorted(edges)
            assert not any(start % 64 for start, _ in spans)


@given(LAYERS)
def test_drafts_move_nothing_that_a_transfer_carries(layers):
    specs = specs_for(layers, heads=2)
    plain, drafting = (lay_out_cache(specs, 2, most_drafts) for most_drafts in (0, 9))
    assert (plain.groups, plain.frame_bytes, plain.used_bytes) == (
        drafting.groups,
        drafting.frame_bytes,
        drafting.used_bytes,
    )
    for spec, ours, theirs in zip(specs, plain.layers, drafting.layers, strict=True):
        if isinstance(spec, StateSpec):
            assert ours.blocks == theirs.blocks
        else:
            assert ours == theirs
