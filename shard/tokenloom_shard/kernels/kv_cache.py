"""How a layer finds its keys and values, or its recurrent state, in the KV cache."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LayerCache:
    """One layer's view of the KV cache.

    A row of `frames` is this layer's part of a frame: its keys and values for one page of tokens. Layers that keep the
    same pages form a cache group, which has a page table for each sequence; `scheduler/cache_layout.py` has the whole
    picture. Position p of the batch's sequence s is token `p % PAGE_SIZE` of the frame

        batch.page_tables[batch.table_starts[group, s] + p // PAGE_SIZE * frames_per_page + frame_offset]

    With a sliding window, a table omits the pages before the first that its chunk attends to, so its start may be
    negative. No kernel may look those pages up or use their frames, which by then belong to others.

    Other layers' parts may lie between two rows, so a kernel steps from frame to frame by `frames.stride(0)`.
    `frames` has the kernels' type even if it holds 8-bit codes and their scales, which kernels then view as bytes.
    """

    frames: Tensor  # [frames, *Kernels.page_shape]
    group: int = 0
    frames_per_page: int = 1
    frame_offset: int = 0  # which of a page's frames is this layer's


@dataclass(frozen=True, kw_only=True)
class LayerState(LayerCache):
    """A recurrent layer's view of the KV cache, in which `frames` is float32 [frames, floats in a frame].

    The batch names a source page and a target page for each sequence s. Block b of the source starts at

        frames[batch.page_tables[batch.state_sources[s] + places[b, 0]], places[b, 1]]

    A kernel takes the source's state, which stands at `state_starts[s]`, and replays the saved inputs from there to the
    chunk's start. It goes on through the chunk, stores the state in the target as it stands at `state_ends[s]`, and
    saves the inputs of the chunk's tokens from there on. At most `replay_room` tokens are replayed, and at most so many
    lie past the state's end. Source and target are often one page, and their blocks of saved inputs always are.
    """

    places: Tensor  # int32 [blocks, 2], for the blocks of its `StateSpec`: those of the state, and then of saved inputs
    num_blocks: int  # how many of them are the state's
    replay_room: int  # the rows of each block of saved inputs
