"""The one log line of a request, whether it came to the router or to a shard's gRPC port."""

import logging
import re
from dataclasses import dataclass

from tokenloom_proto import errors

log = logging.getLogger(__name__)

MAX_VALUE_CHARACTERS = 256
# The server or its plugins word the messages of these. Any other error's may quote the request.
_QUOTE_NOTHING = (
    errors.Forbidden,
    errors.GenerationFailed,
    errors.Overloaded,
    errors.TimedOut,
    errors.TooLarge,
    errors.Unauthorized,
    errors.Unavailable,
)
_OUTCOMES = {
    errors.InvalidRequest: "validation",
    errors.NotFound: "validation",
    errors.TooLarge: "validation",
    errors.Unauthorized: "denied",
    errors.Forbidden: "denied",
    errors.Overloaded: "overloaded",
    errors.Unavailable: "unavailable",
}
_MAY_BE_LONG = ("id", "conversation_id", "reason", "client")
_TIMES = ("time_to_first_token", "seconds")
_LEADING = frozenset(["id", "conversation_id", "outcome", "prompt_tokens", "generated_tokens", "seconds"])  # in text
_WORD_START = re.compile(r"(?<=.)(?=[A-Z])")


@dataclass(kw_only=True)
class RequestLine:
    """What is logged of a request. A field that is None is left out. None may hold a prompt or a key's value."""

    id: str | None = None  # the one in the reply's body, or else the request's
    conversation_id: str | None = None
    outcome: str = "ok"  # or validation, overloaded, unavailable, denied, generation or dropped
    route: str | None = None
    method: str | None = None
    status: int | str = ""  # an HTTP status, or the name of a gRPC code
    reason: str | None = None
    model: str | None = None
    adapter: str | None = None
    key: str | None = None  # its name
    client: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    generated_tokens: int | None = None
    time_to_first_token: float | None = None
    seconds: float = 0

    def note_error(self, error: errors.TokenloomError) -> None:
        self.reason = _reason_of(error)
        self.outcome = next((_OUTCOMES[kind] for kind in type(error).__mro__ if kind in _OUTCOMES), "generation")

    def log(self, level: int = logging.INFO) -> None:
        """Log it. The call never waits for the log to be written."""
        if not log.isEnabledFor(level):
            return
        fields = {name: value for name, value in vars(self).items() if value is not None}
        for name in _MAY_BE_LONG:
            if name in fields:
                fields[name] = fields[name][:MAX_VALUE_CHARACTERS]
        for name in _TIMES:
            if name in fields:
                fields[name] = round(fields[name], 3)
        message = _as_text(fields)
        fields.setdefault("conversation_id", None)
        # `log.log` would search the stack for a line number that no format shows.
        log.handle(log.makeRecord(log.name, level, "", 0, message, (), None, extra={"fields": fields}))


def _as_text(fields: dict[str, object]) -> str:
    """Strings are quoted and escaped, so that none can pass for another field."""
    text = "Request"
    for name in ("id", "conversation_id"):
        if name in fields:
            text += f" {name}={fields[name]!a}"
    text += f" outcome={fields['outcome']}"
    if "prompt_tokens" in fields:
        text += f" tokens={fields['prompt_tokens']}+{fields.get('generated_tokens', 0)}"
    text += f" seconds={fields['seconds']:.3f}"
    return text + "".join([f" {name}={value!a}" for name, value in fields.items() if name not in _LEADING])


def _reason_of(error: errors.TokenloomError) -> str:
    """Give an error's kind, such as `not_found`, and as much more as cannot quote the request."""
    if type(error) is errors.TokenloomError:
        return "internal_error"
    kind = _WORD_START.sub("_", type(error).__name__).lower()
    if isinstance(error, errors.ContextOverflow) and error.max_tokens:
        return f"{kind}: at least {error.num_tokens} tokens, of at most {error.max_tokens}"
    return f"{kind}: {error}" if isinstance(error, _QUOTE_NOTHING) else kind
