"""Holds a submission to its key's tokens a minute."""

import asyncio
from collections.abc import Callable, Sequence

from tokenloom_proto import rules
from tokenloom_proto.key_limits import Account, Meter
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.request import ValidRequest
from tokenloom_router.serving.choice import Choice

LONGEST_WAIT_S = 1  # before looking again, since another of the key's requests may give tokens back


def admit(account: Account, valid_requests: Sequence[ValidRequest], limits: pb.Limits) -> Meter | None:
    """Pays for the start of a submission, or refuses it. A prompt counts once, however many samples it has."""
    if account.key.tokens_per_minute is None:
        return None
    num_prompt_tokens = 0
    max_new_tokens = []  # by choice
    for valid in valid_requests:
        num_prompt_tokens += len(valid.sequence.prompt_ids)
        most = 0 if valid.request.pooling else rules.max_new_tokens(valid.sequence, limits)
        max_new_tokens += [most] * valid.request.n
    return account.admit(num_prompt_tokens, max_new_tokens)


class Pacer:
    """Lets a choice run on only once its key has paid. Until then its sequence pauses, as if its client were slow.

    Tokens that have been generated are never held back.
    """

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._held: dict[Choice, Callable[[], None]] = {}  # in the order of their turns
        self._timer: asyncio.TimerHandle | None = None

    def advance(self, choice: Choice, let_run: Callable[[], None]) -> None:
        """Calls `let_run` now, or else when the key has tokens again."""
        wait_s = self._meter.advance(choice.index, choice.num_tokens)
        if not wait_s:
            self._held.pop(choice, None)
            let_run()
            return
        self._held[choice] = let_run
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(min(wait_s, LONGEST_WAIT_S), self._try_again)

    def finish(self, choice: Choice) -> None:
        self._held.pop(choice, None)
        self._meter.finish(choice.index, choice.num_tokens)

    def close(self, is_refused: bool) -> None:
        if self._timer:
            self._timer.cancel()
        self._held.clear()
        self._meter.close(is_refused)

    def _try_again(self) -> None:
        self._timer = None
        for choice, let_run in list(self._held.items()):
            self.advance(choice, let_run)
