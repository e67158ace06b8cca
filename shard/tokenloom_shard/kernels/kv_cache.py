"""How a layer finds its keys and values in the KV cache."""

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
    """

    frames: Tensor  # [frames, *Kernels.page_shape]
    group: int = 0
    frames_per_page: int = 1
    frame_offset: int = 0  # which of a page's frames is this layer's
