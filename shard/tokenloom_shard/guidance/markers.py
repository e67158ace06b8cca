"""The tokens that llguidance never matches as text: special ones, and every added one that looks like `<tag>`."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

MAX_TEXTUAL_LENGTH = 100  # of a marker that text may hold


class Markers:
    """Finds the markers in a text. `ids` has each one's id by its spelling.

    `textual_ids` are those that are not special, such as `<table>`. A reply shows them, so free text may hold them.
    """

    def __init__(self, ids: Mapping[str, int], textual_ids: Collection[int] = ()) -> None:
        self.ids = ids
        longest_first = sorted(ids, key=len, reverse=True)
        any_marker = "|".join(map(re.escape, longest_first)) or "(?!)"  # without markers, it never matches
        self._pattern = re.compile(f"({any_marker})")

        self._textual = {
            text: id_ for text, id_ in ids.items() if id_ in textual_ids and len(text) <= MAX_TEXTUAL_LENGTH
        }
        self._all_textual = "\0".join(self._textual)
        self._by_beginning: dict[str, list[int]] = defaultdict(list)
        self._by_ending: dict[str, list[int]] = defaultdict(list)
        for text, id_ in self._textual.items():
            for cut in range(len(text)):
                self._by_beginning[text[: cut + 1]].append(id_)
                self._by_ending[text[cut:]].append(id_)
        self._all_but = functools.lru_cache(256)(self._write_all_but)

    def split(self, text: str) -> list[str]:
        """Give plain texts and markers alternately. The first and the last are plain, and may be empty."""
        return self._pattern.split(text)

    def textual(self, excludes: Iterable[str]) -> str | None:
        """Give a Lark expression for any marker that text may hold without coming to hold one of `excludes`."""
        if not self._textual:
            return None
        return self._all_but(frozenset(id_ for text in excludes if text for id_ in self._overlapping(text)))

    def _overlapping(self, text: str) -> list[int]:
        """Give the textual markers that can share characters with an occurrence of the text."""
        found = [self.ids[marker] for marker in self.split(text)[1::2]]
        if text in self._all_textual:
            found += [id_ for marker, id_ in self._textual.items() if text in marker]
        for length in range(1, min(len(text), MAX_TEXTUAL_LENGTH) + 1):
            found += self._by_beginning.get(text[-length:], ())
            found += self._by_ending.get(text[:length], ())
        return found

    def _write_all_but(self, banned: frozenset[int]) -> str | None:
        runs: list[list[int]] = []  # the first and the last id of each
        for id_ in sorted(set(self._textual.values()) - banned):
            if runs and runs[-1][1] == id_ - 1:
                runs[-1][1] = id_
            else:
                runs.append([id_, id_])
        ranges = ",".join(f"{first}-{last}" for first, last in runs)
        return f"<[{ranges}]>" if runs else None
