"""Who holds each page of the key/value cache, and which prefixes the pages hold. Numbers only, no tensors."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Reversible

PAGE_SIZE = 32  # tokens; the C kernels have the same constant


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class PagePool:
    """Each page is held by one or more sequences, or cached (held by none, but still findable), or free."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self.holders: Counter[int] = Counter()
        self.cached: OrderedDict[int, None] = OrderedDict()  # the next to be evicted comes first
        self.free = list(reversed(range(num_pages)))  # a stack, so that untouched memory stays untouched
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_available(self) -> int:
        return self.num_pages - len(self.holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest known run of leading keys."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.cached.pop(page, None)
            self.holders[page] += 1

    def take(self) -> int:
        if self.free:
            page = self.free.pop()
        else:
            page, _ = self.cached.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self.holders[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Make a full page findable. It is never written again."""
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def forget(self) -> None:
        self.free += self.cached
        self.cached.clear()
        self._page_of.clear()
        self._key_of.clear()

    def release(self, pages: Reversible[int]) -> None:
        for page in reversed(pages):  # a prefix's end is evicted before its start
            self.holders[page] -= 1
            if not self.holders[page]:
                del self.holders[page]
                if page in self._key_of:
                    self.cached[page] = None
                else:
                    self.free.append(page)
