"""Keeps the same model, weights and adapters on all replicas: when they change, and when a replica joins."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial

from tokenloom_proto.errors import InvalidRequest, NotFound, StartupError, TokenloomError, Unavailable
from tokenloom_proto.fingerprints import surely_differ_in_weights, weights_of
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.weight_version import WeightVersion

log = logging.getLogger(__name__)

UNLOAD_TIMEOUT_S = 30  # a direct caller may use an adapter for ever; the shard drops it after that
FIELDS_THAT_MUST_AGREE = ("tasks", "vocab_size", "hidden_size", "eos_token_ids")


class Synchronizer:
    """Owns what every replica should hold: the weights, their version label, and the adapters.

    A replica serves only once it holds all that. A change succeeds if any replica takes it; the others fall behind,
    and catch up by joining again. Changes and joins happen one at a time.
    """

    def __init__(self, fleet: Fleet, adapters: Mapping[str, str]) -> None:
        self.adapters = dict(adapters)  # folders by name
        self.weights_folder: str | None = None  # set if the weights were updated
        self._fleet = fleet
        self._version = WeightVersion()
        self._changed_at: dict[str, float] = {}  # by the adapter's name, or "" for the weights
        self._changing = asyncio.Lock()  # so that no replica joins in the middle of a change
        self._updating = asyncio.Lock()  # held while weights are replaced, when no request runs on any replica

    def weight_version(self, fingerprint: str = "") -> str:
        """Returns the version of an answer that was computed under this fingerprint, or by default the fleet's."""
        return self._version.of(fingerprint or self._fleet.last_info.fingerprint)

    def changed_at(self, adapter: str) -> float:
        """Returns when the last change of the weights or of this adapter ended, or infinity during one."""
        return max(self._changed_at.get(name, -math.inf) for name in ("", adapter))

    def relabel_weights(self, label: str) -> None:
        self._version.relabel(label, [replica.info for replica in self._fleet.serving])

    async def update_weights(self, folder: str, label: str | None) -> None:
        async with self._updating, self._changing:
            for behind in await self._change("", partial(_load_weights, folder=folder)):
                behind.updated_weights = ""
            self.weights_folder = folder
            self._fleet.refresh()
            self._version = WeightVersion(label or None, [replica.info for replica in self._fleet.serving])

    async def wait_for_update(self) -> None:
        """Returns once no update of the weights is under way."""
        async with self._updating:
            pass

    async def load_adapter(self, name: str, folder: str) -> None:
        async with self._changing:
            for behind in await self._change(name, partial(_load_adapter, name=name, folder=folder)):
                behind.adapters.pop(name, None)
            self.adapters[name] = folder

    def withdraw_adapter(self, name: str) -> None:
        """Takes an adapter off the list, so that no new request can name it. The replicas still hold it."""
        if not self.adapters.pop(name, None):
            raise NotFound(f"The adapter {name[:200]!r} is not loaded")

    async def unload_adapter(self, name: str) -> None:
        """Has the replicas drop a withdrawn adapter. One that is away does so when it joins."""
        with contextlib.suppress(Unavailable):
            await self._fleet.on_each(partial(_unload_adapter, name=name))

    async def join(self, replica: Replica) -> None:
        """Brings a replica up to date, opens its stream and lets it serve, or raises why it cannot."""
        info = await replica.client.ask_info()  # so that one which does not answer never holds the lock
        if info.instance == replica.condemned_instance:
            raise Unavailable("The audit has found it wrong, and it has yet to restart")
        async with self._changing:
            replica.info = await replica.client.ask_info()
            self._compare_models(replica)
            await self._restore_weights(replica)
            self._compare_weights(replica)
            await self._restore_adapters(replica)
            await replica.client.open_stream()
            replica.start_serving()
            self._fleet.refresh()

    async def _change(self, adapter: str, change: Callable[[Replica], Awaitable[None]]) -> list[Replica]:
        """Makes a change on all serving replicas, and returns those that now lack it. It raises if none takes it."""
        self._changed_at[adapter] = math.inf
        try:
            results = await self._fleet.on_each(change)
        finally:
            self._changed_at[adapter] = time.monotonic()
        errors = [result for result in results.values() if isinstance(result, TokenloomError)]
        if len(errors) == len(results):
            raise errors[0]
        changed = [replica for replica, error in results.items() if not error]
        behind = [replica for replica in self._fleet.replicas if replica not in changed]
        for replica in behind:
            if replica.is_serving:  # any other is stopping or away, and catches up when it joins
                replica.fall_behind()
        return behind

    def _compare_models(self, replica: Replica) -> None:
        """Keeps out a replica of another model, even while all the others are away."""
        known = self._fleet.last_info
        if not known.tasks:  # this is the first
            return
        for name in FIELDS_THAT_MUST_AGREE:
            if getattr(replica.info, name) != getattr(known, name):
                raise InvalidRequest(f"It has another model than the others: its {name} differs")

    async def _restore_weights(self, replica: Replica) -> None:
        """Repeats the last update, since a restarted shard has loaded the weights that it was launched with."""
        folder = self.weights_folder
        before = replica.updated_weights
        if not folder or before == replica.info.fingerprint:
            return
        try:
            await _load_weights(replica, folder)
        except InvalidRequest as error:
            if self._fleet.serving:
                raise
            log.error(f"Cannot load {folder} again, so the original weights serve. {error}")
            self.weights_folder = None
            self._version = WeightVersion()
        if surely_differ_in_weights(before, replica.updated_weights) and self._fleet.serving:
            replica.updated_weights = before
            raise InvalidRequest(f"{folder} no longer holds the weights that the others have; update them again")

    def _compare_weights(self, replica: Replica) -> None:
        """Keeps other weights out, if they can only have come from files that changed under a running server.

        A shard on another host may be the first of a rolling update, so it serves, under a version of its own.
        """
        info = replica.info
        others = [other.info.fingerprint for other in self._fleet.serving if other.info.num_shards == info.num_shards]
        differs = any(weights_of(other) != weights_of(info.fingerprint) for other in others)
        if replica.is_local:
            files_have_changed = differs
        else:
            is_sure = any(surely_differ_in_weights(other, info.fingerprint) for other in others)
            files_have_changed = is_sure and self.weights_folder is not None
        if files_have_changed and self._fleet.has_started.is_set():
            raise InvalidRequest(
                "It has other weights than the replicas that serve, so the model's files have changed. "
                "Restart the server, or update the weights from a folder"
            )
        if not self._version.covers(info) or differs:
            log.warning(
                f"The shard at {replica.address} has other weights, configuration or release than the others had. "
                f"Its answers have the fingerprint {info.fingerprint} and the weight version "
                f"{self.weight_version(info.fingerprint)}"
            )

    async def _restore_adapters(self, replica: Replica) -> None:
        held = {adapter.name: adapter.fingerprint for adapter in replica.info.adapters}
        for name in replica.adapters.keys() - self.adapters.keys():
            await _unload_adapter(replica, name)
        for name, folder in list(self.adapters.items()):
            if name in held and held[name] == replica.adapters.get(name):
                continue
            try:
                await self._restore_adapter(replica, name, folder)
            except InvalidRequest as error:
                if self._fleet.is_first_start:
                    raise StartupError(f"--lora-adapters {name}: {error}") from None
                if self._fleet.serving:
                    raise
                log.error(f"The adapter {name!r} is gone. {error}")
                self.adapters.pop(name, None)

    async def _restore_adapter(self, replica: Replica, name: str, folder: str) -> None:
        """An adapter's fingerprint depends on its layout, so it is compared only with those of equal replicas."""
        before = replica.adapters.get(name)
        await _load_adapter(replica, name, folder)
        equals = [other for other in self._fleet.serving if other.info.fingerprint == replica.info.fingerprint]
        if any(other.fingerprints(name) != replica.fingerprints(name) for other in equals):
            replica.adapters[name] = ""  # it holds the name, but is to read the folder again at its next try
            raise InvalidRequest(
                f"{folder} no longer holds the adapter {name!r} that the others have; load it again with `load_inplace`"
            )
        if before and before != replica.adapters[name] and not equals:
            log.warning(f"The adapter {name!r} is not what it was on {replica.address}; {folder} may have changed")


async def _load_weights(replica: Replica, folder: str) -> None:
    response = await replica.client.ask("UpdateWeights", pb.UpdateWeightsRequest(folder=folder))
    replica.info.fingerprint = response.fingerprint
    replica.updated_weights = response.fingerprint


async def _load_adapter(replica: Replica, name: str, folder: str) -> None:
    adapter = await replica.client.ask("LoadAdapter", pb.LoadAdapterRequest(name=name, folder=folder, replace=True))
    replica.adapters[name] = adapter.fingerprint


async def _unload_adapter(replica: Replica, name: str) -> None:
    with contextlib.suppress(Unavailable, NotFound):  # a shard that has been restarted does not have it
        await replica.client.ask("UnloadAdapter", pb.UnloadAdapterRequest(name=name), UNLOAD_TIMEOUT_S)
        replica.adapters.pop(name, None)
