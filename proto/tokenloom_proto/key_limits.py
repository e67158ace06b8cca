"""A key's limits on open requests and on tokens a minute. Each process that takes requests keeps its own count."""

import math
import time
from collections.abc import Callable, Sequence

from tokenloom_proto.allowances import ALLOWANCE_TOKENS
from tokenloom_proto.errors import InvalidRequest, PromptOverKeyLimit, RateLimited
from tokenloom_proto.key_file import Key

Clock = Callable[[], float]


class Limiter:
    """Owns an account for each key's name, which outlasts changes to the key's value and limits."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock
        self._accounts: dict[str, Account] = {}

    def account(self, key: Key) -> "Account":
        """Returns the key's account, which goes by this key's limits from now on."""
        if key.name not in self._accounts:
            self._accounts[key.name] = Account(key, self._clock)
        account = self._accounts[key.name]
        account.follow(key)
        return account


class Account:
    """One key's open requests, and its tokens: a bucket that holds a minute's worth, and refills evenly."""

    def __init__(self, key: Key, clock: Clock) -> None:
        self.key = key
        self.num_open_requests = 0
        self._clock = clock
        self._spent = 0.0  # tokens that the bucket lacks
        self._refilled_at = clock()

    def follow(self, key: Key) -> None:
        """Takes the key's present limits. The time until now refills the bucket at the old rate."""
        if key is not self.key:
            self._refill()
            self.key = key
            self._spent = min(self._spent, (key.tokens_per_minute or 0) + ALLOWANCE_TOKENS)

    def open_request(self) -> None:
        """Counts a request until `close_request`, or refuses it."""
        limit = self.key.max_open_requests
        if limit is not None and self.num_open_requests >= limit:
            raise RateLimited(f"The key `{self.key.name}` is at its limit on open requests, which is {limit}", 1)
        self.num_open_requests += 1

    def close_request(self) -> None:
        self.num_open_requests -= 1

    def admit(self, num_prompt_tokens: int, max_new_tokens: Sequence[int]) -> "Meter | None":
        """Pays for a request's prompts and for the start of each reply, or refuses it. Close the meter in the end.

        `max_new_tokens` has an entry for each sequence. A key without a limit on tokens needs no meter.
        """
        limit = self.key.tokens_per_minute
        if limit is None:
            return None
        starts = [min(most, ALLOWANCE_TOKENS) for most in max_new_tokens]
        cost = num_prompt_tokens + sum(starts)
        needed = cost - max(starts, default=0)  # one reply is on credit, so that the bucket can be used to its end
        about_limit = f"The key `{self.key.name}` may use {limit} tokens a minute"
        if needed > limit and len(starts) == 1:
            overflow = f"this model's maximum context length is {limit} tokens"  # the words that agents know
            problem = f"{about_limit}, so for it {overflow}, but the request has {needed} prompt tokens"
            raise PromptOverKeyLimit(problem, num_tokens=needed, max_tokens=limit)
        if needed > limit:
            remedy = "ask for fewer or shorter prompts and replies"
            raise InvalidRequest(f"{about_limit}, but this request needs {needed} to start: {remedy}")
        if wait_s := math.ceil(self.seconds_until(needed)):
            raise RateLimited(f"{about_limit}, and has too few left. Try again in {wait_s} s", wait_s)
        self.pay(cost)
        return Meter(self, num_prompt_tokens, max_new_tokens, starts)

    def seconds_until(self, num_tokens: int) -> float:
        """Returns how long it is until the bucket has so many tokens, if none are spent meanwhile."""
        limit = self.key.tokens_per_minute
        if limit is None:
            return 0
        self._refill()
        return max(0, self._spent + num_tokens - limit) * 60 / limit

    def pay(self, num_tokens: int) -> None:
        """Takes tokens from the bucket, or with a negative number gives them back."""
        self._refill()
        self._spent = max(0, self._spent + num_tokens)

    def _refill(self) -> None:
        now = self._clock()
        limit = self.key.tokens_per_minute
        self._spent = max(0, self._spent - (now - self._refilled_at) * limit / 60) if limit else 0
        self._refilled_at = now


class Meter:
    """Pays for one request's tokens before they are generated, and gets back what was not used.

    A sequence may run `ALLOWANCE_TOKENS` ahead of its reader, so that lead is what is paid for. While the bucket is
    empty no lead is renewed. So however many sequences a key has, it is never more than one lead over its limit.
    """

    def __init__(
        self, account: Account, num_prompt_tokens: int, max_new_tokens: Sequence[int], paid: list[int]
    ) -> None:
        self._account = account
        self._num_prompt_tokens = num_prompt_tokens
        self._max_new_tokens = max_new_tokens
        self._paid = paid  # new tokens, by sequence
        self._used = [0] * len(paid)

    def advance(self, index: int, num_generated: int) -> float:
        """Pays for a sequence's lead beyond the tokens that it has generated, and returns 0.

        If the bucket is empty, returns the seconds after which to call again. Do not raise its allowance until then.
        """
        self._used[index] = num_generated
        unpaid = min(num_generated + ALLOWANCE_TOKENS, self._max_new_tokens[index]) - self._paid[index]
        if unpaid <= 0:
            return 0
        if wait_s := self._account.seconds_until(0):
            return wait_s
        self._account.pay(unpaid)
        self._paid[index] += unpaid
        return 0

    def finish(self, index: int, num_generated: int) -> None:
        """Settles a sequence that has ended."""
        self._account.pay(num_generated - self._paid[index])
        self._paid[index] = num_generated
        self._used[index] = num_generated

    def close(self, is_refused: bool = False) -> None:
        """Settles all sequences. The prompts are free if the server has turned the request away after all."""
        refund = sum(self._paid) - sum(self._used)
        if is_refused and not any(self._used):
            refund += self._num_prompt_tokens
        self._account.pay(-refund)
        self._paid = list(self._used)
        self._num_prompt_tokens = 0
