"""What a layer can ask the KV cache to keep.

A layer that keeps an entry for each token declares a `CacheSpec`. Its `Retention` says which pages it keeps, so another
rule for that is a new subclass here, and nothing else changes. A recurrent layer declares a `StateSpec`, and a layer
that reads another's entries a `SharedCache`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from tokenloom_proto.pages import PAGE_SIZE
from tokenloom_shard.scheduler.pages import pages_for


class Retention(ABC):
    """Says which of a sequence's pages a layer still reads. Layers with equal retentions share a page table."""

    @abstractmethod
    def first_page(self, position: int) -> int:
        """Give the first page that the token at `position` reads. No later token reads an earlier one."""

    @abstractmethod
    def longest_hit(self, is_cached: Callable[[int], bool], most_pages: int) -> int:
        """Give the longest prefix, in pages, from whose end the layer can go on with the pages that are cached."""

    @abstractmethod
    def most_pages_held(self, length: int, most_uncommitted: int) -> int:
        """Give the most pages that a sequence needs at one time, on its way to `length` tokens.

        The steps that are under way reach at most `most_uncommitted` tokens past its last commit.
        """


@dataclass(frozen=True)
class FullContext(Retention):
    """The layer reads every earlier token."""

    def first_page(self, position: int) -> int:
        return 0

    def longest_hit(self, is_cached: Callable[[int], bool], most_pages: int) -> int:
        for page in range(most_pages):
            if not is_cached(page):
                return page
        return most_pages

    def most_pages_held(self, length: int, most_uncommitted: int) -> int:
        return pages_for(length)


@dataclass(frozen=True)
class SlidingWindow(Retention):
    """The layer reads the last `size` tokens, the current one included, and gives back the pages behind them."""

    size: int

    def first_page(self, position: int) -> int:
        return max(0, position + 1 - self.size) // PAGE_SIZE

    def longest_hit(self, is_cached: Callable[[int], bool], most_pages: int) -> int:
        hit = most_pages
        page = hit - 1
        while page >= self.first_page(hit * PAGE_SIZE):
            if not is_cached(page):
                hit = page  # every longer prefix needs this page
            page -= 1
        return hit

    def most_pages_held(self, length: int, most_uncommitted: int) -> int:
        return pages_for(self.size + most_uncommitted) + 1  # the window may begin within a page


@dataclass(frozen=True)
class CacheSpec:
    """One layer's needs, on one rank."""

    retention: Retention
    page_shape: tuple[int, ...]  # of the tensor that holds its keys and values for one page of tokens


@dataclass(frozen=True)
class SharedCache:
    """The layer keeps nothing, and is given the cache of an earlier one."""

    layer: int  # an index into the model's list of specs


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer's needs for each sequence, on one rank, as the sizes of contiguous blocks of float32.

    A state cannot be rewound. So it advances only over tokens that are settled, and the layer saves the inputs of the
    others, to replay those that turn out to stay. Snapshots and transfers carry the state alone.
    """

    blocks: tuple[int, ...]  # of the state
    input_blocks: tuple[int, ...] = ()  # of one token's saved inputs; each block has a row for every token of the room


LayerSpec = CacheSpec | SharedCache | StateSpec
