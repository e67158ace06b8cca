"""Planners and sequences without a model."""

import math
from array import array

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.shares import Share
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_layout import lay_out_cache
from tokenloom_shard.scheduler.cache_manager import CacheManager
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext, SlidingWindow, StateSpec
from tokenloom_shard.scheduler.chunk import ChunkResult
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.scheduler.prefix_keys import PrefixKeys
from tokenloom_shard.scheduler.sequence import Sequence, SequenceSpec
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript

RECURRENT = None  # in place of a layer's window


def limits_for(pages, batch=4, prefill=48, adapters=0):
    return pb.Limits(
        max_total_tokens=pages * PAGE_SIZE,
        max_batch_size=batch,
        max_batch_prefill_tokens=prefill,
        max_batch_adapters=adapters,
        num_pages=pages,
    )


def layout_for(windows, most_drafts=0):
    """`windows` has each layer's window, or 0 for a layer that reads the full context, or RECURRENT."""

    def spec(window):
        if window is RECURRENT:
            return StateSpec(blocks=(16, 16), input_blocks=(1,))
        return CacheSpec(SlidingWindow(window) if window else FullContext(), (1,))

    return lay_out_cache([spec(window) for window in windows], most_drafts=most_drafts)


def planner_for(limits, windows=(0,), prefix_caching=True, most_drafts=0):
    return Planner(CacheManager(layout_for(windows, most_drafts), limits, prefix_caching), limits)


def make_sequence(prompt, new=10**6, id_=0, allowance=math.inf, salt=b"", is_bidirectional=False, spans=(), **spec):
    """`spec` has fields of `SequenceSpec`, and of its `Share`."""
    share = Share(most_tokens=len(prompt) + new, **{name: spec.pop(name) for name in Share._fields if name in spec})
    layout = PromptLayout(len(prompt), bidirectional_spans=(range(len(prompt)),) if is_bidirectional else spans)
    transcript = Transcript(array("i", prompt), layout)
    spec = SequenceSpec("owner", id_, new, share, **spec)
    keys = PrefixKeys(transcript, pb.Sequence(cache_salt=salt), str(spec.adapter_serial))
    return Sequence(spec, transcript, keys, allowance=allowance)


def add_all(planner, *sequences):
    for sequence in sequences:
        planner.add(sequence)
    return sequences


def step(planner, most_drafts=0):
    """Run a step in which every draw and every draft is token 5. Give each sequence in it, and its number of tokens."""
    plan = planner.plan()
    for sequence, chunk in plan.items():
        if most_drafts and chunk.num_draws and chunk.num_tokens == 1:
            room = planner.make_room_for_drafts(sequence, chunk, most_drafts)
            planner.add_drafts(sequence, chunk, array("i", [5] * room))
    planner.commit(plan, [ChunkResult([pb.Token(id=5)] * chunk.num_draws) for chunk in plan.values()])
    return [(sequence, chunk.num_tokens) for sequence, chunk in plan.items()]
