"""Every error that is meant for a user. Each edge (HTTP, gRPC, the command line) maps them to its own codes."""

import re
from collections.abc import Mapping
from typing import Self

_MESSAGE_WITH_FIELD = re.compile(r"`(?P<field>[\w.]+)` (?P<problem>.*)", re.DOTALL)


class TokenloomError(Exception):
    """The message is one line that names the cause."""


class StartupError(TokenloomError):
    """The server cannot start with this model, machine or settings."""


class RestartWanted(TokenloomError):
    """A shard ends because it has been told to restart, and has not crashed. The message is the reason."""


class InvalidRequest(TokenloomError):
    """The request is at fault. If one field is, the message is that field's name in backticks, and then the problem."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"`{field}` {message}" if field else message)
        self.field = field
        self.problem = message

    @classmethod
    def from_message(cls, message: str) -> Self:
        """Rebuild the error that a shard has sent.

        `tokenloom.v1` carries only the message, in a call's status or a `Finish`. So its form is part of the contract
        between routers and shards of any release, and this is the inverse of `__init__`.
        """
        if match := _MESSAGE_WITH_FIELD.fullmatch(message):
            return cls(match["problem"], match["field"])
        return cls(message)

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Give the same error with the name that a dialect has for the field, if `names` lists one."""
        field = names.get(self.field or "", self.field)
        return type(self)(self.problem, field)


class TooLong(InvalidRequest):
    """An input to pool has too many tokens."""


class ContextOverflow(InvalidRequest):
    """A prompt is too long to be continued. Agents shorten their history when their dialect's error says so."""

    def __init__(self, message: str, field: str | None = None, num_tokens: int = 0, max_tokens: int = 0) -> None:
        """The prompt has at least `num_tokens`, and may have `max_tokens`."""
        super().__init__(message, field)
        self.num_tokens = num_tokens
        self.max_tokens = max_tokens

    def renamed(self, names: Mapping[str, str]) -> Self:
        return type(self)(self.problem, super().renamed(names).field, self.num_tokens, self.max_tokens)


class PromptOverKeyLimit(ContextOverflow):
    """A prompt has more tokens than its key may use in a minute, so waiting cannot help."""


class TooCostly(InvalidRequest):
    """The parts of a request cost too much together, so no one of them is to blame."""


class NotFound(TokenloomError):
    """The request names something that does not exist, such as a model."""


class Unauthorized(TokenloomError):
    """The request's key is missing or wrong."""


class Forbidden(TokenloomError):
    """The caller may not do this here."""


class TooLarge(TokenloomError):
    """The request is over a limit on its size."""


class Overloaded(TokenloomError):
    """There is no room for the request now. It may be sent again later."""


class RateLimited(Overloaded):
    """The request's key is at one of its limits. The server itself may have room."""

    def __init__(self, message: str, retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Unavailable(TokenloomError):
    """No shard is there to take the request."""


class GenerationFailed(TokenloomError):
    """The request was valid and was started, but could not be finished."""


class TimedOut(TokenloomError):
    """The request has taken longer than it may."""
