"""What becomes known of an HTTP request while it is answered. `metrics/` makes its one log line of that."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from tokenloom_proto import errors
from tokenloom_proto.request_line import RequestLine

SERVER_STOPPED = "server_stopped"


@dataclass(slots=True)
class Report:
    """Each layer that learns something of the request writes it here."""

    line: RequestLine = field(default_factory=RequestLine)
    field_at_fault: str | None = None  # a client may have made it up, so it is not fit for the log as it is
    wants_no_line: bool = False  # SGLang's `no_logs`

    def note_error(self, error: errors.TokenloomError) -> None:
        """Keeps the first error's reason. It keeps no reference to the error, which would hold the body."""
        if not self.line.reason:
            self.line.note_error(error)
            self.field_at_fault = error.field if isinstance(error, errors.InvalidRequest) else None

    def note_cut(self, status: int, reason: str) -> None:
        """Notes that the connection has refused the request by itself, whatever a handler does after that."""
        self.line.status = status
        self.line.reason = reason
        self.line.outcome = "validation"

    def note_drop(self, reason: str) -> None:
        """Notes why the reply was not sent to its end, unless an error came before that."""
        if not self.line.reason:
            self.line.reason = reason
            self.line.outcome = "dropped"


current: ContextVar[Report] = ContextVar("report")


def report_in(scope: Any) -> Report:
    """Returns the report of an ASGI scope, for the connection too, which is outside the request's context.

    It lies in the scope's `state`, which copies of the scope share.
    """
    report: Report = scope.setdefault("state", {}).setdefault("tokenloom_report", Report())
    return report


def current_report() -> Report:
    """Returns the report of the request that is being answered. Outside of one, what is written is lost."""
    return current.get(None) or Report()
