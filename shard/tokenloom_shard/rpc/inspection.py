"""A shard's part in the audit: the calls by which it checks its weights, and by which it is restarted."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn, TypeVar

from tokenloom_proto.errors import InvalidRequest, RestartWanted
from tokenloom_shard.engine.engine import Engine

log = logging.getLogger(__name__)

T = TypeVar("T")

# A slice of a check takes this share of the time that the engine spent on other things since the one before.
CHECK_SHARE = 0.1
SHORTEST_SLICE_S = 0.002
LONGEST_SLICE_S = 0.1
DISK_PATIENCE_S = 60  # for the prefix cache to be removed
REPLY_S = 0.2  # for the reply to be sent, before the process ends
MAX_REASON_CHARACTERS = 200


class Inspection:
    """Paces the checks, of which one runs at a time, and sees a restart through. It runs on the gRPC thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._checking = asyncio.Lock()
        self._leaving: asyncio.Task[list[str]] | None = None

    async def check_weights(self) -> list[str]:
        """Name what has changed in any rank's memory. A step runs between each two slices, if there is one to run."""
        if not self._engine.info.has_checksums:
            raise InvalidRequest("This shard has taken no checksums: start it with --weight-checksums")
        commands = self._engine.commands
        async with self._checking:
            is_first = True
            slice_s = SHORTEST_SLICE_S
            while True:
                asked_at = time.monotonic()
                damaged = await self._between_steps(partial(commands.check_weights, slice_s, is_first))
                if damaged is not None:
                    return damaged
                is_first = False
                waited_s = time.monotonic() - asked_at - slice_s
                slice_s = min(max(CHECK_SHARE * waited_s, SHORTEST_SLICE_S), LONGEST_SLICE_S)

    async def restart(self, reason: str) -> list[str]:
        """Verify the caches on disk, give the findings, and end the process, even if the caller leaves."""
        if not self._leaving:
            printable = "".join(filter(str.isprintable, reason[:MAX_REASON_CHARACTERS]))
            self._leaving = asyncio.create_task(self._leave(printable or "no reason was given"))
        return await asyncio.shield(self._leaving)

    async def _leave(self, reason: str) -> list[str]:
        def end() -> NoReturn:
            raise RestartWanted(reason)

        try:
            findings = await self._revoke_prefixes()
            findings += await self._between_steps(self._engine.commands.verify_packed_weights)
            for finding in findings:
                log.warning(f"Before the restart: {finding}")
            return findings
        finally:
            asyncio.get_running_loop().call_later(REPLY_S, self._engine.inbox.put, end)

    async def _revoke_prefixes(self) -> list[str]:
        """A page that was computed wrongly has a valid checksum on disk, so none of them can be cleared."""
        disk = self._engine.disk
        if not disk:
            return []
        try:
            removed = await self._between_steps(disk.revoke)
            await asyncio.wait_for(asyncio.wrap_future(removed), DISK_PATIENCE_S)
        except InvalidRequest as error:
            return [str(error)]
        except TimeoutError:
            return [f"The prefix cache on disk has not been emptied within {DISK_PATIENCE_S} s"]
        return ["The model's prefix cache on disk has been removed"]

    async def _between_steps(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._engine.between_steps(work))
