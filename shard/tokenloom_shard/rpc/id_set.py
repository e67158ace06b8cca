"""The sequence ids that a stream has seen."""

import bisect


class IdSet:
    """Keeps ids as ranges, so that a stream which counts upwards costs nothing however long it lives."""

    def __init__(self) -> None:
        self._edges: list[int] = []  # sorted: start, end, start, end...

    @property
    def num_ranges(self) -> int:
        return len(self._edges) // 2

    def __contains__(self, id_: int) -> bool:
        return bisect.bisect_right(self._edges, id_) % 2 == 1

    def add(self, id_: int) -> None:
        if id_ in self:
            return
        for edge in (id_, id_ + 1):  # an edge that meets another cancels it
            at = bisect.bisect_left(self._edges, edge)
            if self._edges[at : at + 1] == [edge]:
                del self._edges[at]
            else:
                self._edges.insert(at, edge)
