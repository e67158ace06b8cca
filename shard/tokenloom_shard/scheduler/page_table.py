"""The pages that one sequence holds in one cache group."""

from array import array

from tokenloom_shard.scheduler.cache_layout import CacheGroup
from tokenloom_shard.scheduler.pages import Page


class PageTable:
    """Maps a run of a sequence's pages, from `first_page` up to `end_page`, to their frames.

    Page i holds the tokens from i * PAGE_SIZE on. Only the cache manager changes a table.
    """

    def __init__(self, group: CacheGroup, first_page: int = 0) -> None:
        self.retention = group.retention
        self.frames_per_page = group.frames_per_page
        self.first_page = first_page  # those before it have been given back
        self.end_page = first_page
        self.frames = array("i")  # of all its pages, in order

    def frames_between(self, first_page: int, end_page: int) -> "array[int]":
        start = (first_page - self.first_page) * self.frames_per_page
        end = (end_page - self.first_page) * self.frames_per_page
        return self.frames[start:end]

    def page(self, index: int) -> Page:
        return tuple(self.frames_between(index, index + 1))

    def pages(self) -> list[Page]:
        frames = iter(self.frames)
        return list(zip(*[frames] * self.frames_per_page, strict=True))  # each tuple takes the next frames

    def append(self, page: Page) -> None:
        self.frames.extend(page)
        self.end_page += 1

    def pop_first(self) -> Page:
        page = self.page(self.first_page)
        del self.frames[: self.frames_per_page]
        self.first_page += 1
        return page
