"""Every error that is meant for a user. Each edge (HTTP, gRPC, the command line) maps them to its own codes."""


class TokenloomError(Exception):
    """The message is one line that names the cause."""


class StartupError(TokenloomError):
    """The server cannot start with this model, machine or settings."""


class InvalidRequest(TokenloomError):
    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(f"`{field}` {message}" if field else message)
        self.field = field
        self.problem = message


class TooLong(InvalidRequest):
    pass


class NotFound(TokenloomError):
    pass


class Unauthorized(TokenloomError):
    pass


class Forbidden(TokenloomError):
    pass


class TooLarge(TokenloomError):
    pass


class Overloaded(TokenloomError):
    pass


class Unavailable(TokenloomError):
    """No shard is there to take the request."""


class GenerationFailed(TokenloomError):
    """The request was valid and was started, but could not be finished."""
