"""Divides something that is bounded, such as the queue's places, among keys and among their requests."""

from collections.abc import Hashable
from dataclasses import dataclass, field

FEW_PEERS = 8  # so many priorities of a key, or requests of a priority, each get something however small the limit
MAX_OVERDRAFT = 2  # a key's requests stop growing toward their shares once the key holds this many times its own

Holder = tuple[Hashable, ...]  # a key's name, and perhaps one of its priorities and one of the requests with that


@dataclass(slots=True)
class _Account:
    amount: int = 0
    parts: dict[Hashable, "_Account"] = field(default_factory=dict)  # only those that hold something


class Holdings:
    """Counts how much each holder has, and says who may take more.

    Below the limit anyone may, so one holder alone can use it all. What was taken is never taken back, since that would
    undo work. Instead a holder that has less than an equal share may go past the limit, while the others get nothing
    until the total is below it again. So k keys together hold at most about 1 + 1/2 + ... + 1/k times what one can.
    """

    def __init__(self) -> None:
        self._all = _Account()

    @property
    def total(self) -> int:
        return self._all.amount

    def add(self, holder: Holder, amount: int = 1) -> None:
        if not amount:
            return
        account = self._all
        account.amount += amount
        for name in holder:
            if name not in account.parts:
                account.parts[name] = _Account()
            account = account.parts[name]
            account.amount += amount

    def remove(self, holder: Holder, amount: int = 1) -> None:
        if not amount:
            return
        account = self._all
        account.amount -= amount
        for name in holder:
            part = account.parts[name]
            part.amount -= amount
            if not part.amount:
                del account.parts[name]
                return
            account = part

    def allows(self, holder: Holder, limit: int, amount: int = 1) -> bool:
        """Says whether the holder may take so much more. A key that has nothing always may."""
        if self._all.amount < limit:
            return True
        key_name, *inner_names = holder
        account = self._all.parts.get(key_name)
        if account is None:
            return True
        share = limit / len(self._all.parts)
        if account.amount + amount <= share:
            return True

        may_grow = account.amount < MAX_OVERDRAFT * share
        for name in inner_names:
            peers = account.parts
            if name not in peers:
                return len(peers) < FEW_PEERS or amount <= share / (len(peers) + 1)
            account = peers[name]
            share /= len(peers)
            if may_grow and account.amount + amount <= share:
                return True
        return False

    def amount_of(self, holder: Holder) -> int:
        """Returns what a holder has. A key's name alone gives the sum over its requests."""
        account = self._all
        for name in holder:
            if name not in account.parts:
                return 0
            account = account.parts[name]
        return account.amount
