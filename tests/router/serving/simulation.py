"""The loader on a simulated clock, with the launcher's real budget, and models that are only their timings."""

import asyncio
import contextlib
import random
import selectors
from collections import Counter
from pathlib import Path

from tokenloom_launcher.memory.budget import Budget, Claim
from tokenloom_launcher.memory.devices import HOST, Share
from tokenloom_proto.errors import StartupError, Unavailable
from tokenloom_router.listing import Listing
from tokenloom_router.serving.loader import Loader
from tokenloom_router.serving.residency import Residency, now
from tokenloom_router.settings import RouterSettings

MAX_ITERATIONS = 2_000_000


class SimulatedLoop(asyncio.SelectorEventLoop):
    """Where a real loop would sleep, this one moves its clock on."""

    def __init__(self):
        self._now = 0.0
        self._num_iterations = 0
        selector = selectors.SelectSelector()
        selector.select = self._skip
        super().__init__(selector)

    def time(self):
        return self._now

    def _skip(self, timeout):
        self._num_iterations += 1
        assert timeout is not None, "every task waits, and no timer is set"
        assert self._num_iterations < MAX_ITERATIONS, "something spins"
        self._now += timeout
        return []


def simulate(scenario):
    with asyncio.Runner(loop_factory=SimulatedLoop) as runner:
        return runner.run(scenario)


class Model:
    """It is its own observer, and keeps a count of what it is told."""

    def __init__(self, world, key, size, load_s, settings):
        self.world, self.key, self.size, self.load_s = world, key, size, load_s
        listing = Listing(key=key, model_id="m", folder=Path(), addresses=[], settings=RouterSettings(**settings))
        self.residency = Residency(listing, f"m{key}", world.loader.wake)
        self.observer = self
        self.events = Counter()
        self.num_open = 0
        self.num_failures = 0
        self.is_connected = False
        self.is_broken = False
        self.death = None  # a future, while its processes exist

    @property
    def state(self):
        return self.residency.state

    async def request(self, seconds=0.0, key_name=""):
        """Holds the model for so long, and gives the time that it waited first."""
        asked_at = now()
        holder = object()
        await self.residency.wait_to_hold(holder, key_name)
        waited_s = now() - asked_at
        self.num_open += 1
        try:
            if not self.num_failures:
                assert self.death and self.is_connected
            await asyncio.sleep(seconds)
        finally:
            self.num_open -= 1
            self.residency.release(holder)
        return waited_s

    def kill(self):
        if self.death and not self.death.done():
            self.num_failures += 1
            self.death.set_result("restarts used up")

    async def connect(self, on_serving):
        await self.world.delay()
        if self.is_broken or self.world.is_unlucky():
            self.num_failures += 1
            raise StartupError("a bad tokenizer")
        self.is_connected = True
        try:
            on_serving()
            await asyncio.Future()
        finally:
            self.is_connected = False

    def fail_all(self, cause):
        pass

    def loaded(self, seconds):
        self.events["loaded"] += 1

    def load_failed(self):
        self.events["load_failed"] += 1

    async def unloading(self):
        await self.world.delay()
        assert not self.num_open, "unloaded under an open request"

    def unloaded(self, reason):
        self.events[reason] += 1


class World:
    """A launcher, a loader and its models. With a seed, every call takes a random time, and some may fail."""

    def __init__(self, capacity, seed=None, failure_rate=0.0):
        self.random = None if seed is None else random.Random(seed)
        self.failure_rate = failure_rate
        self.capacity = capacity
        self.budget = Budget({HOST: capacity})
        self.loader = Loader(self)
        self.models = []

    def add(self, size=1, load_s=4.0, **settings):
        model = Model(self, len(self.models), size, load_s, settings)
        self.models.append(model)
        self.budget.add(model.key, Claim(Share(size), is_pinned=model.residency.is_pinned))
        self.loader.add(model)
        return model

    async def remove(self, model):
        await self.loader.remove(model)
        assert not model.death and not model.num_open
        self.budget.remove(model.key)

    @contextlib.asynccontextmanager
    async def running(self):
        async with asyncio.TaskGroup() as background:
            loader = background.create_task(self.loader.run())
            async with asyncio.timeout(100_000), asyncio.TaskGroup() as tasks:
                yield tasks
            loader.cancel()

    async def delay(self):
        if self.random:
            await asyncio.sleep(self.random.choice([0, 0, 0.001, 0.3]))

    def is_unlucky(self):
        return self.random and self.random.random() < self.failure_rate

    # The launcher.

    async def reserve(self, key, unloadable):
        await self.delay()
        pinned = sum(other.size for other in self.models if other.residency.is_pinned and other.key != key)
        if pinned + self.models[key].size > self.capacity or self.is_unlucky():
            raise Unavailable("it can never fit")
        victims = self.budget.reserve(key, unloadable)
        await self.delay()
        return victims

    async def start(self, key):
        model = self.models[key]
        while not self.budget.can_hold(key):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        self.budget.hold(key)
        model.death = asyncio.Future()
        assert sum(other.size for other in self.models if other.death) <= self.capacity
        await asyncio.sleep(model.load_s)
        if self.is_unlucky():
            raise Unavailable("the shard did not start")

    async def stop(self, key, reason):
        await self.delay()
        self.budget.mark_leaving(key)
        await self.delay()
        self.models[key].death = None
        self.budget.release(key)
        await self.delay()

    async def wait_for_failure(self, key):
        return await asyncio.shield(self.models[key].death)
