"""What a layer can ask the KV cache to keep.

Each layer declares a `CacheSpec`. Its `Retention` says which pages it keeps, so another rule for that is a new subclass
here, and nothing else changes.

Both kinds so far hold an entry for each token, which is never changed once it is committed. Recurrent state, which is
updated in place, is not supported yet. It also needs the cache manager to keep snapshots and to undo rejected drafts,
and `cache_layout.py` to mix pages of different shapes; the planner would still speak only of tokens.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from tokenloom_proto.pages import PAGE_SIZE


class Retention(ABC):
    """Says which of a sequence's pages a layer still reads. Layers with equal retentions share a page table."""

    @abstractmethod
    def first_page(self, position: int) -> int:
        """Give the first page that the token at `position` reads. No later token reads an earlier one."""

    @abstractmethod
    def longest_hit(self, is_cached: Callable[[int], bool], most_pages: int) -> int:
        """Give the longest prefix, in pages, from whose end the layer can go on with the pages that are cached."""

    @abstractmethod
    def tokens_to_reserve(self, length: int, reachable: int) -> int:
        """Give the position up to which a sequence of `length` tokens should hold pages now.

        The steps that can be under way before its next commit end at `reachable` or before.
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

    def tokens_to_reserve(self, length: int, reachable: int) -> int:
        return length  # all at once, so that a prompt never stalls half way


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

    def tokens_to_reserve(self, length: int, reachable: int) -> int:
        return min(length, reachable)  # the pages that it gives back pay for the rest


@dataclass(frozen=True)
class CacheSpec:
    """One layer's needs, on one rank."""

    retention: Retention
    page_shape: tuple[int, ...]  # of the tensor that holds its keys and values for one page of tokens
