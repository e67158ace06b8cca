"""Whether one model is in memory, which requests hold it there, and which wait for it."""

import asyncio
import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from tokenloom_proto.errors import NotFound, Overloaded, Unavailable
from tokenloom_proto.holdings import Holdings
from tokenloom_router.dispatch.notifier import Notifier
from tokenloom_router.listing import Listing

State = Literal["unloaded", "loading", "loaded", "unloading", "failed"]

TURN_PER_LOAD = 2  # a busy model stays this many times as long as it took to load, before it gives way to another
MAX_TURN_S = 60
PAUSE_PER_LOAD = 0.25  # within its turn, it counts as idle only after this share of that time without a request
MAX_PAUSE_S = 1
MAX_DRAIN_S = 30  # a model that is to go holds up new requests for so long, before it takes them again for a while
FIRST_BACK_OFF_S = 1  # after a failure; it doubles with each further one
MAX_BACK_OFF_S = 60


class Departure(NamedTuple):
    """Why a model is unloaded."""

    kind: Literal["idle", "memory", "admin", "failure", "removed"]
    reason: str  # for the log


def now() -> float:
    """All times here are on the event loop's clock, so that a test can simulate it."""
    return asyncio.get_running_loop().time()


class Residency:
    """Owns one model's state, the requests that hold it, and the line of those that wait.

    Requests call `try_hold` or `wait_to_hold`, and then `release`, each with an object that stands for the request.
    Only the `Loader` moves it between states.
    """

    def __init__(self, listing: Listing, name: str, on_change: Callable[[], None]) -> None:
        self.key = listing.key
        self.name = name
        self.is_essential = listing.is_essential
        self.is_pinned = listing.is_essential or listing.settings.pinned
        self.is_removed = False
        self.state: State = "unloaded"
        self.error: str | None = None  # the cause of its last failure, until it has loaded again
        self.departure: Departure | None = None  # once set, new requests wait, and it goes when open ones have ended
        self.last_used_at = -math.inf
        self.wanted_since = -math.inf  # when a request last found nobody else waiting
        self.retry_at = -math.inf

        idle_unload_s = listing.settings.idle_unload
        self._idle_unload_s = math.inf if idle_unload_s is None else idle_unload_s
        self._keep_s = self._idle_unload_s
        self._max_waiters = listing.settings.max_concurrent_requests
        self._holders: set[object] = set()
        self._waiters: dict[asyncio.Future[None], object] = {}  # each with its holder, in the order of their coming
        self._places_in_line = Holdings()  # by key
        self._stragglers: set[object] = set()  # the holders that have outlasted MAX_DRAIN_S
        self._draining_since = math.inf  # until the stragglers are known
        self._loaded_at = -math.inf
        self._load_s = 0.0
        self._back_off_s = FIRST_BACK_OFF_S
        self._num_stays = 0  # that have ended, and loads that were given up
        self._on_change = on_change
        self._changes = Notifier()

    # What requests call.

    def try_hold(self, holder: object) -> bool:
        """Keeps the model loaded until `release`, if it takes requests now."""
        is_draining = self.departure and not self._stragglers
        takes_requests = self.is_essential or (self.state == "loaded" and not is_draining)
        if not takes_requests or self.is_removed:
            return False
        self._holders.add(holder)
        return True

    async def wait_to_hold(self, holder: object, key_name: str = "") -> None:
        """The same, but has the model loaded if it must be. If this raises or is cancelled, nothing is held.

        Keys share the line as they share the queue.
        """
        if self.try_hold(holder):
            return
        if self.is_removed:
            raise NotFound(f"The model `{self.name}` has been removed")
        if now() < self.retry_at:
            raise self._unavailable()
        if not self._places_in_line.allows((key_name,), self._max_waiters):
            raise Overloaded(f"Model is overloaded: {self._max_waiters} requests wait for `{self.name}` to load")

        waiter = asyncio.get_running_loop().create_future()
        if not self._waiters and not self.is_pinned:
            self.wanted_since = now()
        self._waiters[waiter] = holder
        self._places_in_line.add((key_name,))
        self._changed()
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled() and not waiter.exception():  # it was let in just before
                self.release(holder)
            self._waiters.pop(waiter, None)
            self._changed()
            raise
        finally:
            self._places_in_line.remove((key_name,))

    def release(self, holder: object) -> None:
        self._holders.remove(holder)
        self._stragglers.discard(holder)
        if self.is_pinned:
            return
        self.last_used_at = now()
        if not self.num_holds:
            self._changed()

    def keep_for(self, seconds: float | None) -> None:
        """Sets how long the model stays once it is idle, until it is next unloaded. None is its --idle-unload."""
        if self.state in ("loading", "loaded"):
            self._keep_s = self._idle_unload_s if seconds is None else seconds
            self._changed()

    # What an admin calls.

    def end_back_off(self) -> None:
        self.retry_at = min(self.retry_at, now())
        self._changed()

    async def unload(self) -> None:
        """Returns once the requests that are open have ended, and the model has gone. Later ones load it again."""
        if self.is_absent:
            return
        num_stays = self._num_stays
        if self.state != "unloading":
            self.set_departure(Departure("admin", "that was asked for"))
        await self._changes.wait_until(lambda: self._num_stays > num_stays)

    def refuse_waiters(self, cause: str) -> None:
        for waiter in self._take_waiters():
            waiter.set_exception(Unavailable(cause))
        self._changed()

    # What the loader reads.

    @property
    def num_holds(self) -> int:
        return len(self._holders)

    @property
    def num_waiting(self) -> int:
        return len(self._waiters)

    @property
    def is_absent(self) -> bool:
        return self.state in ("unloaded", "failed")

    @property
    def is_in_use(self) -> bool:
        return bool(self.num_holds or self._waiters)

    @property
    def is_wanted(self) -> bool:
        return self.is_pinned or bool(self._waiters)

    @property
    def turn_ends_at(self) -> float:
        """Until then it is not taken from its clients, or two busy models would spend all their time loading."""
        return self._loaded_at + min(TURN_PER_LOAD * self._load_s, MAX_TURN_S)

    @property
    def idle_from(self) -> float:
        """From when it counts as idle. Within its turn, the gap between two requests of one client does not count."""
        if self.num_holds:
            return math.inf
        pause_s = min(PAUSE_PER_LOAD * self._load_s, MAX_PAUSE_S)
        return min(self.last_used_at + pause_s, self.turn_ends_at)

    @property
    def expires_at(self) -> float:
        """When it is unloaded for being idle. While requests hold it, that is as if they all ended now."""
        if self.is_pinned or self.state != "loaded":
            return math.inf
        return self._keep_s + (now() if self.num_holds else self.last_used_at)

    @property
    def reopens_at(self) -> float:
        """When a model that is to go has waited too long for its open requests, so that `reopen` is due."""
        if self.state != "loaded" or not self.departure:
            return math.inf
        return max(self._draining_since, self._loaded_at) + MAX_DRAIN_S

    def due_departure(self) -> Departure | None:
        """Returns why the model is to be unloaded now, if it is. A load that is under way may be cut short."""
        is_unused = not self.num_holds if self.state == "loaded" else self.state == "loading" and not self.is_in_use
        if not is_unused:
            return None
        if self.is_removed and not self._waiters:
            return Departure("removed", "it was removed")
        if self.departure or now() < self.expires_at:
            return self.departure
        return Departure("idle", f"idle for {self._keep_s:g} s")

    async def wait_until_tried(self) -> None:
        """Returns once the model's first load has succeeded or failed."""
        await self._changes.wait_until(lambda: self.state in ("loaded", "failed") or self.is_removed)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Checks the condition after each change of state."""
        await self._changes.wait_until(condition)

    # What the loader calls.

    def set_departure(self, departure: Departure | None) -> None:
        """Has new requests wait so that the model can go, or with None lets them in again."""
        if not self.departure:
            self._draining_since = now()
            self._stragglers.clear()
        self.departure = departure
        if not departure and self.state == "loaded":
            self._admit_waiters()
        self._changed()

    def reopen(self) -> None:
        """Takes new requests until those that are open now have ended, so that one stalled client does not stop all.

        That happens only once for each departure, or a model whose requests are all long would never go.
        """
        self._draining_since = math.inf
        self._stragglers = set(self._holders)
        self._admit_waiters()
        self._changed()

    def mark_removed(self) -> None:
        """Refuses new requests. The model goes once those that are open or wait have ended."""
        self.is_removed = True
        self.is_pinned = False
        self.is_essential = False
        self._changed()

    def on_promised(self) -> None:
        self.state = "loading"
        self._changed()

    def on_loaded(self, load_s: float) -> None:
        """Those who waited are served, even if the model is to go again."""
        self.state = "loaded"
        self.error = None
        self.last_used_at = now()
        self._loaded_at = now()
        self._load_s = load_s
        self._back_off_s = FIRST_BACK_OFF_S
        self._admit_waiters()
        self._changed()

    def on_unloading(self, departure: Departure) -> None:
        self.state = "unloading"
        self.departure = departure
        self._changed()

    def on_failure(self, cause: str) -> None:
        """Refuses those who wait, and any others until the back-off has passed."""
        self.error = cause
        self.retry_at = now() + self._back_off_s
        self.wanted_since = self.retry_at
        self._back_off_s = min(2 * self._back_off_s, MAX_BACK_OFF_S)
        self.refuse_waiters(str(self._unavailable()))
        self.on_unloading(Departure("failure", f"it has failed: {cause}"))

    def on_gone(self) -> None:
        """Takes note that the model has neither a process nor a promise of memory."""
        self.state = "failed" if self.error else "unloaded"
        self.departure = None
        self._keep_s = self._idle_unload_s
        self._num_stays += 1
        self._changed()

    def _admit_waiters(self) -> None:
        for waiter, holder in self._take_waiters().items():
            self._holders.add(holder)
            waiter.set_result(None)

    def _take_waiters(self) -> dict[asyncio.Future[None], object]:
        waiters = {waiter: holder for waiter, holder in self._waiters.items() if not waiter.cancelled()}
        self._waiters.clear()
        return waiters

    def _unavailable(self) -> Unavailable:
        return Unavailable(f"The model `{self.name}` has failed: {self.error}")

    def _changed(self) -> None:
        self._changes.notify()
        self._on_change()
