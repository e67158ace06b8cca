"""The submissions that are open on one model, and the gate that new ones pass."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from tokenloom_proto.errors import InvalidRequest
from tokenloom_router.dispatch.notifier import Notifier
from tokenloom_router.prompts.media import MediaJob
from tokenloom_router.serving.choice import Choice
from tokenloom_router.serving.submission import Submission


class OpenSubmissions:
    """Owns each submission's media until it is closed, and lets administration abort, await or hold submissions."""

    def __init__(self) -> None:
        self.num_held = 0  # requests that wait at the gate
        self._media: dict[Submission, MediaJob] = {}
        self._is_gate_open = asyncio.Event()
        self._is_gate_open.set()
        self._finishes = Notifier()

    def add(self, submission: Submission, media: MediaJob) -> None:
        self._media[submission] = media

    def remove(self, submission: Submission) -> None:
        self._media.pop(submission).close()

    def on_choice_finished(self) -> None:
        self._finishes.notify()

    def abort(self, is_meant: Callable[[Choice], bool] | None = None, tenant: str | None = None) -> None:
        """Ends the choices that are meant, or by default all. With a tenant, it ends only that one's."""
        for submission in self._media:
            if tenant in (None, submission.sender.tenant):
                submission.abort(choice for choice in submission.choices if is_meant is None or is_meant(choice))

    async def wait_until_finished(self, is_meant: Callable[[Choice], bool]) -> None:
        """Returns once those of the choices now open that are meant have finished."""
        awaited = [choice for submission in self._media for choice in submission.choices if is_meant(choice)]

        def have_finished() -> bool:
            while awaited and awaited[-1].finish:
                awaited.pop()
            return not awaited

        await self._finishes.wait_until(have_finished)

    @contextlib.contextmanager
    def holding_new_ones(self) -> Iterator[None]:
        """Within this the gate is shut."""
        if not self._is_gate_open.is_set():
            raise InvalidRequest("Another update is under way")
        self._is_gate_open.clear()
        try:
            yield
        finally:
            self._is_gate_open.set()

    async def pass_gate(self) -> None:
        while not self._is_gate_open.is_set():  # it may be shut again before this task wakes
            self.num_held += 1
            try:
                await self._is_gate_open.wait()
            finally:
                self.num_held -= 1
