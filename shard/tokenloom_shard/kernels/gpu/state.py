"""The arguments that all recurrent Triton kernels take."""

from torch import Tensor

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.gpu.base import strided
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.recurrent import History


def state_arguments(cache: LayerState, batch: Batch) -> dict[str, object]:
    """Give what says where each sequence's state lies, and how far the step takes it."""
    return {
        **strided(frames=cache.frames),
        "places": cache.places,
        "replay_room": cache.replay_room,
        "page_tables": batch.page_tables,
        "query_starts": batch.query_starts,
        "positions": batch.positions,
        "state_sources": batch.state_sources,
        "state_targets": batch.state_targets,
        "state_starts": batch.state_starts,
        "state_ends": batch.state_ends,
    }


def history_arguments(x: Tensor, history: History, cache: LayerState) -> dict[str, object]:
    """Give what describes a matrix of inputs together with its earlier rows. Both blocks are rows of `places`."""
    return {
        **strided(x=x),
        "first_block": history.first_block,
        "first_input_block": cache.num_blocks + history.first_input_block,
        "CHANNELS": history.channels,
        "LOOKBACK": history.lookback,
    }
