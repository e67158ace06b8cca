"""Who holds each page of the KV cache, and which prefixes the pages hold. It deals in numbers, not tensors."""

from array import array
from collections import OrderedDict
from collections.abc import Hashable

from tokenloom_proto.pages import PAGE_SIZE

Page = tuple[int, ...]  # the frames that it is made of; see `cache_layout.py`


def pages_for(num_tokens: int) -> int:
    return -(-num_tokens // PAGE_SIZE)


class PagePool:
    """Makes pages of any size out of equal frames, so memory moves freely between cache groups and never fragments.

    Each frame is in exactly one state. It is free, or part of a page that sequences hold, or part of a cached page,
    which nobody holds but which can still be found by its key until its frames are needed.
    """

    def __init__(self, num_frames: int) -> None:
        self.num_frames = num_frames
        self.num_held_frames = 0
        self.num_cached_frames = 0
        self.holders: dict[Page, int] = {}
        self.cached: OrderedDict[Page, None] = OrderedDict()  # the next to be evicted comes first
        self.free = array("i", reversed(range(num_frames)))  # a stack, so that untouched memory stays untouched
        self._page_of: dict[Hashable, Page] = {}
        self._key_of: dict[Page, Hashable] = {}

    @property
    def num_available_frames(self) -> int:
        return self.num_frames - self.num_held_frames

    def find(self, key: Hashable) -> Page | None:
        return self._page_of.get(key)

    def take(self, num_frames: int) -> Page:
        """Make a new page with one holder, evicting cached pages as needed. That many frames must be available."""
        while len(self.free) < num_frames:
            self._evict(next(iter(self.cached)))
        page = tuple(reversed(self.free[-num_frames:]))
        del self.free[-num_frames:]
        self.holders[page] = 1
        self.num_held_frames += num_frames
        return page

    def hold(self, page: Page) -> None:
        """Add a holder to a page that was found by its key."""
        if page in self.holders:
            self.holders[page] += 1
            return
        del self.cached[page]
        self.num_cached_frames -= len(page)
        self.holders[page] = 1
        self.num_held_frames += len(page)

    def release(self, page: Page) -> None:
        self.holders[page] -= 1
        if self.holders[page]:
            return
        del self.holders[page]
        self.num_held_frames -= len(page)
        if page in self._key_of:
            self.cached[page] = None
            self.num_cached_frames += len(page)
        else:
            self.free.extend(reversed(page))

    def publish(self, page: Page, key: Hashable) -> None:
        """Make a full page findable, unless another with that key is held. It is never written again.

        It replaces a twin that nobody holds, which would be evicted before the pages that follow this one.
        """
        twin = self._page_of.get(key)
        if twin is not None and twin in self.cached:
            self._evict(twin)
        if key not in self._page_of:
            self._page_of[key] = page
            self._key_of[page] = key

    def unpublish(self, page: Page) -> None:
        """Make a page unfindable. If nobody holds it, that frees it."""
        if page in self.cached:
            self._evict(page)
        elif page in self._key_of:
            del self._page_of[self._key_of.pop(page)]

    def touch(self, key: Hashable) -> None:
        """Make a cached page, if there is one with that key, the last to be evicted."""
        page = self._page_of.get(key)
        if page and page in self.cached:
            self.cached.move_to_end(page)

    def forget_prefixes(self) -> None:
        for page in list(self.cached):
            self._evict(page)
        self._page_of.clear()
        self._key_of.clear()

    def _evict(self, page: Page) -> None:
        del self.cached[page]
        del self._page_of[self._key_of.pop(page)]
        self.num_cached_frames -= len(page)
        self.free.extend(reversed(page))
