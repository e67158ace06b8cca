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
_WORD_START = re.compile(r"(?<=.)(?=[A-Z])")


@dataclass(slots=True, kw_only=True)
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
        fields: dict[str, object] = {}
        for name in self.__slots__:
            value = getattr(self, name)
            if isinstance(value, str):
                fields[name] = value[:MAX_VALUE_CHARACTERS]
            elif isinstance(value, float):
                fields[name] = round(value, 3)
            elif value is not None:
                fields[name] = value
        message = self._text(dict(fields))
        fields.setdefault("conversation_id", None)
        # `log.log` would search the stack for a line number that no format shows.
        log.handle(log.makeRecord(log.name, level, "", 0, message, (), None, extra={"fields": fields}))

    def _text(self, fields: dict[str, object]) -> str:
        """Strings are quoted and escaped, so that none can pass for another field."""
        words = [f"{name}={fields.pop(name)!a}" for name in ("id", "conversation_id") if name in fields]
        words.append(f"outcome={fields.pop('outcome')}")
        if "prompt_tokens" in fields:
            words.append(f"tokens={fields.pop('prompt_tokens')}+{fields.pop('generated_tokens', 0)}")
        words.append(f"seconds={fields.pop('seconds'):.3f}")
        words += [f"{name}={value!a}" for name, value in fields.items()]
        return "Request " + " ".join(words)


def _reason_of(error: errors.TokenloomError) -> str:
    """Give an error's kind, such as `not_found`, and as much more as cannot quote the request."""
    if type(error) is errors.TokenloomError:
        return "internal_error"
    kind = _WORD_START.sub("_", type(error).__name__).lower()
    if isinstance(error, errors.ContextOverflow) and error.max_tokens:
        return f"{kind}: at least {error.num_tokens} tokens, of at most {error.max_tokens}"
    return f"{kind}: {error}" if isinstance(error, _QUOTE_NOTHING) else kind
