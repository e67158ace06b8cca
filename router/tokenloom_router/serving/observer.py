"""The one interface through which serving reports to logs, metrics and traces. `metrics/` implements it."""

from collections.abc import Sequence
from typing import Protocol

from tokenloom_proto.errors import TokenloomError
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.dispatch.ticket import TokenTimer
from tokenloom_router.request import Request
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.submission import Submission


class Observer(Protocol):
    """Hears what happens to one model and its requests. It only reads what it is given."""

    def watch(self, fleet: Fleet, queue: Queue) -> None:
        """Starts to report the load of the model's replicas and queue."""

    def chosen(self) -> None:
        """Notes that the present HTTP request is for this model."""

    def refused(self, requests: Sequence[Request], error: TokenloomError) -> None:
        """Notes that one HTTP request's prompts were refused before any was queued."""

    def ended(self, submission: Submission) -> None:
        """Notes that a submission was closed, however it ended."""

    def time_tokens(self, choice: Choice, received_at: float) -> TokenTimer:
        """Returns a timer for a sequence of a request that arrived at this time."""

    def loaded(self, seconds: float) -> None:
        """Notes that the model has loaded, and how long that took."""

    def load_failed(self) -> None:
        """Notes that a load has failed."""

    async def unloading(self) -> None:
        """Takes a last look at the model's shards, which are about to stop."""

    def unloaded(self, reason: str) -> None:
        """Notes that the model has gone: idle, memory, admin, failure or removed."""
