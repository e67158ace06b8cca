"""A limit on memory that open requests hold, which no one key can use up."""

from collections import Counter


class MemoryPool:
    """Counts the bytes that each tenant holds. The tenant "" stands for everyone, and may fill the pool.

    Any other, once it has several requests, holds no more than it leaves free. So there is room for a newcomer.
    """

    def __init__(self, max_bytes: int) -> None:
        self._free_bytes = max_bytes
        self._held_bytes = Counter[str]()

    def try_hold(self, tenant: str, num_bytes: int, num_own_bytes: int) -> bool:
        """Takes more bytes for a request that already holds `num_own_bytes`, and returns whether there was room."""
        held = self._held_bytes[tenant]
        has_other_requests = bool(tenant) and held > num_own_bytes
        must_stay_free = held + num_bytes if has_other_requests else 0
        if num_bytes and self._free_bytes - num_bytes < must_stay_free:
            return False
        self._held_bytes[tenant] += num_bytes
        self._free_bytes -= num_bytes
        return True

    def release(self, tenant: str, num_bytes: int) -> None:
        self._held_bytes[tenant] -= num_bytes
        self._free_bytes += num_bytes
