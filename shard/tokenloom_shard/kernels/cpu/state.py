"""Mirrors the types of `c/state.h`, which all recurrent kernels take."""

from ctypes import Structure, c_int64, c_void_p

from torch import Tensor

from tokenloom_shard.kernels.batch import Batch
from tokenloom_shard.kernels.cpu.abi import Matrix, fields, matrix
from tokenloom_shard.kernels.kv_cache import LayerState
from tokenloom_shard.kernels.operands.recurrent import History


class StateCache(Structure):
    _fields_ = (
        ("frames", c_void_p),
        ("frame_stride", c_int64),
        ("places", c_void_p),
        *fields(c_int64, "num_blocks replay_room"),
        *fields(c_void_p, "num_sequences query_starts positions page_tables"),
        *fields(c_void_p, "state_sources state_targets state_starts state_ends"),
    )


class InputHistory(Structure):
    _fields_ = (
        ("rows", Matrix),
        *fields(c_int64, "first_input_block lookback first_block"),
    )


def state_cache(cache: LayerState, batch: Batch) -> StateCache:
    return StateCache(
        frames=cache.frames.data_ptr(),
        frame_stride=cache.frames.stride(0),
        places=cache.places.data_ptr(),
        num_blocks=cache.num_blocks,
        replay_room=cache.replay_room,
        num_sequences=batch.count("sequences").data_ptr(),
        query_starts=batch.query_starts.data_ptr(),
        positions=batch.positions.data_ptr(),
        page_tables=batch.page_tables.data_ptr(),
        state_sources=batch.state_sources.data_ptr(),
        state_targets=batch.state_targets.data_ptr(),
        state_starts=batch.state_starts.data_ptr(),
        state_ends=batch.state_ends.data_ptr(),
    )


def input_history(x: Tensor, history: History) -> InputHistory:
    assert x.shape[1] == history.channels
    return InputHistory(matrix(x), history.first_input_block, history.lookback, history.first_block)
