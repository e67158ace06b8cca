"""Planners and sequences without a model."""

import math
from array import array

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.scheduler.cache_layout import lay_out_cache
from tokenloom_shard.scheduler.cache_manager import CacheManager
from tokenloom_shard.scheduler.cache_specs import CacheSpec, FullContext, SlidingWindow
from tokenloom_shard.scheduler.chunk import ChunkResult
from tokenloom_shard.scheduler.planner import Planner
from tokenloom_shard.scheduler.prefix_keys import PrefixKeys
from tokenloom_shard.scheduler.sequence import Sequence, SequenceSpec
from tokenloom_shard.scheduler.transcript import PromptLayout, Transcript


def limits_for(pages, batch=4, prefill=48, adapters=0):
    return pb.Limits(
        max_total_tokens=pages * PAGE_SIZE,
        max_batch_size=batch,
        max_batch_prefill_tokens=prefill,
        max_batch_adapters=adapters,
        num_pages=pages,
    )


def layout_for(windows):
    """`windows` has each layer's window, or 0 for a layer that reads the full context."""
    return lay_out_cache([CacheSpec(SlidingWindow(size) if size else FullContext(), (1,)) for size in windows])


def planner_for(limits, windows=(0,), prefix_caching=True):
    return Planner(CacheManager(layout_for(windows), limits, prefix_caching), limits)


def make_sequence(prompt, new=10**6, id_=0, allowance=math.inf, salt=b"", is_bidirectional=False, **spec):
    layout = PromptLayout(len(prompt), bidirectional_spans=(range(len(prompt)),) if is_bidirectional else ())
    transcript = Transcript(array("i", prompt), layout)
    spec = SequenceSpec("owner", id_, new, **spec)
    keys = PrefixKeys(transcript, pb.Sequence(cache_salt=salt), str(spec.adapter_serial))
    return Sequence(spec, transcript, keys, allowance=allowance)


def add_all(planner, *sequences):
    for sequence in sequences:
        planner.add(sequence)
    return sequences


def step(planner):
    """Run a step in which every draw gives token 5. Give each sequence that took part, and its number of tokens."""
    plan = planner.plan()
    planner.commit(plan, [ChunkResult([pb.Token(id=5)] * chunk.num_draws) for chunk in plan.values()])
    return [(sequence, chunk.num_tokens) for sequence, chunk in plan.items()]
