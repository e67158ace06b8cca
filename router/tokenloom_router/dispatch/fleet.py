"""All the shard groups as one: finds them, reconnects, and keeps their weights and adapters the same."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any, Protocol

from tokenloom_proto.errors import InvalidRequest, NotFound, Overloaded, StartupError, TokenloomError, Unavailable
from tokenloom_proto.fingerprints import surely_differ_in_weights, weights_of
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.weight_version import WeightVersion
from tokenloom_router.settings import RouterSettings

log = logging.getLogger(__name__)

DNS = "dns:///"
LOOKUP_S = 2
RETRY_S = 0.1
PULSE_S = 1
REFUSED_RETRY_S = 5  # for a replica that answers, but cannot serve
UNLOAD_S = 30  # a direct caller may use an adapter for ever; the shard drops it after that
_MUST_AGREE = ("tasks", "vocab_size", "hidden_size", "eos_token_ids")


class Listener(Protocol):
    def on_joined(self, replica: Replica) -> None: ...
    def on_outputs(self, replica: Replica, outputs: Iterable[pb.Output]) -> None: ...
    def on_lost(self, replica: Replica) -> None: ...
    def is_using(self, replica: Replica) -> bool: ...


class Fleet:
    def __init__(self, addresses: list[str], adapters: dict[str, str], settings: RouterSettings) -> None:
        self.adapters = adapters  # folders by name; a replica gets them all before it gets requests
        self.weights_folder: str | None = None  # if they were updated
        self.replicas: list[Replica] = []  # as listed; those of one DNS name by address
        self.stuck: set[Replica] = set()  # connected, but their engines do not answer
        self.is_ready = asyncio.Event()  # once all on this machine, and one at least, have served
        self._found: dict[str, list[Replica]] = {address: [] for address in addresses}
        self._settings = settings
        self._info = pb.InfoResponse()
        self._changing = asyncio.Lock()  # so that no replica joins in the middle of a change
        self._version = WeightVersion()
        self._updating = asyncio.Lock()  # held while weights are replaced, when no request runs on any replica

    @property
    def serving(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_serving and not replica.is_leaving]

    @property
    def info(self) -> pb.InfoResponse:
        """One replica's, with the shortest context of any."""
        self._some()
        return self._info

    @property
    def weight_version(self) -> str:
        """That of the replica which `info` describes."""
        return self.version_of(self._info.fingerprint)

    def version_of(self, fingerprint: str) -> str:
        """Give the `weight_version` of an answer that was computed under this fingerprint, if under any."""
        return self._version.of(fingerprint or self._info.fingerprint)

    def relabel_weights(self, label: str) -> None:
        self._version.relabel(label, [replica.info for replica in self.serving])

    async def loads(self) -> dict[Replica, pb.Load]:
        """Of those that answer."""
        infos = await self._on_each(Replica.ask_info)
        return {replica: info.load for replica, info in infos.items() if not isinstance(info, TokenloomError)}

    async def ask_one(self, method: str, request: object, key: object) -> Any:
        """Equal keys go to the same replica while it serves, where they find its cache."""
        *others, last = sorted(self._some(), key=lambda replica: hash((key, replica.address)))[:2]
        for replica in others:
            with contextlib.suppress(Unavailable, Overloaded):
                return await replica.ask(method, request)
        return await last.ask(method, request)

    async def flush_cache(self) -> None:
        for result in (await self._on_each(lambda r: r.ask("FlushCache", pb.FlushCacheRequest(), 60))).values():
            if isinstance(result, TokenloomError):
                raise result

    async def update_weights(self, folder: str, version: str | None) -> None:
        async with self._updating, self._changing:
            for replica in await self._change(partial(_load_weights, folder=folder)):
                replica.weights = ""
            self.weights_folder = folder
            self._describe()
            self._version = WeightVersion(version or None, [replica.info for replica in self.serving])

    async def load_adapter(self, name: str, folder: str) -> None:
        async with self._changing:
            for replica in await self._change(partial(_load_adapter, name=name, folder=folder)):
                replica.adapters.pop(name, None)
            self.adapters[name] = folder

    async def unload_adapter(self, name: str) -> None:
        """A replica that is away hears of it when it is back."""
        with contextlib.suppress(Unavailable):
            await self._on_each(partial(_unload_adapter, name=name))

    async def run(self, listener: Listener) -> None:
        async with asyncio.TaskGroup() as tasks:
            for entry in self._found:
                tasks.create_task(self._follow(entry, tasks, listener))

    async def _follow(self, entry: str, tasks: asyncio.TaskGroup, listener: Listener) -> None:
        """Keep a replica for each address of the entry. One whose address has gone may finish what it has."""
        name = entry.removeprefix(DNS) if entry.startswith(DNS) else ""
        known: dict[Replica, asyncio.Task[None]] = {}
        while True:
            addresses = await _look_up(name) if name else {entry}
            for address in addresses - {replica.address for replica in known}:
                replica = Replica(address, name, self._settings)
                known[replica] = tasks.create_task(self._keep(replica, listener))
            for replica in list(known) if addresses else []:
                replica.is_leaving = replica.address not in addresses
                if replica.is_leaving and not listener.is_using(replica):
                    known.pop(replica).cancel()
            self._found[entry] = sorted(known, key=lambda replica: replica.address)
            self.replicas = [replica for found in self._found.values() for replica in found]
            if not name:
                return
            await asyncio.sleep(LOOKUP_S)

    async def _keep(self, replica: Replica, listener: Listener) -> None:
        complaint = ""
        async with replica.channel:
            while True:
                pulse = asyncio.create_task(self._take_pulse(replica))
                catching_up = asyncio.create_task(_drop_once_behind_and_idle(replica, listener))
                cause = "Its stream has ended"
                has_joined = False
                is_refused = False
                try:
                    await self._join(replica)
                    has_joined = True
                    listener.on_joined(replica)
                    await replica.read(partial(listener.on_outputs, replica))
                except StartupError:
                    raise
                except TokenloomError as error:
                    cause = str(error)
                    is_refused = not has_joined and not isinstance(error, Unavailable)
                finally:
                    pulse.cancel()
                    catching_up.cancel()
                    replica.drop()
                    listener.on_lost(replica)
                    self._describe()
                is_starting = replica.is_local and not self.is_ready.is_set() and not is_refused
                if cause != complaint and not is_starting:
                    log.warning(f"The shard at {replica.address} does not serve. {cause}")
                complaint = cause
                await asyncio.sleep(REFUSED_RETRY_S if is_refused else RETRY_S)

    async def _take_pulse(self, replica: Replica) -> None:
        """An empty input costs nothing, but only the engine's own thread can refuse it, at the end of a step."""

        def mark() -> None:
            self.stuck.add(replica)
            log.warning(f"The shard at {replica.address} has not ended a step for {timeout_s:g} s")

        timeout_s = self._settings.readiness_timeout
        while True:
            await asyncio.sleep(PULSE_S)
            if replica.is_serving:
                timer = asyncio.get_running_loop().call_later(timeout_s, mark)
                try:
                    async with self._updating:  # a replica that has done its part of an update still serves nobody
                        pass
                    with contextlib.suppress(TokenloomError):
                        await replica.ask("Pool", pb.PoolRequest(sequences=[pb.Sequence()]))
                finally:
                    timer.cancel()
                    self.stuck.discard(replica)

    async def _join(self, replica: Replica) -> None:
        await replica.ask_info()  # so that one which does not answer never holds the lock
        async with self._changing:
            replica.info = info = await replica.ask_info()
            other = [name for name in _MUST_AGREE if getattr(info, name) != getattr(self._info, name)]
            if other and self._info.tasks:  # even while they are all away
                raise InvalidRequest(f"It has another model than the others: its {other[0]} differs")
            await self._restore_weights(replica)
            self._compare_weights(replica)
            await self._restore_adapters(replica)
            await replica.open()
            replica.is_serving = True
            self._describe()
        if self.is_ready.is_set() or not replica.is_local:
            log.info(f"The shard at {replica.address} serves")
        if not replica.is_local and not self._settings.admin_key:
            log.info("It counts this router as a direct caller, with their limits, until both have an --admin-key")
        if all(each.is_serving for each in self.replicas if each.is_local):
            self.is_ready.set()

    async def _restore_weights(self, replica: Replica) -> None:
        """A restarted shard has loaded the weights that it was launched with."""
        if not (folder := self.weights_folder) or replica.weights == replica.info.fingerprint:
            return
        before = replica.weights
        try:
            await _load_weights(replica, folder)
        except InvalidRequest as error:
            if self.serving:
                raise
            log.error(f"Cannot load {folder} again, so the original weights serve. {error}")
            self.weights_folder = None
            self._version = WeightVersion()
        if surely_differ_in_weights(before, replica.weights) and self.serving:
            replica.weights = before
            raise InvalidRequest(f"{folder} no longer holds the weights that the others have; update them again")

    def _compare_weights(self, replica: Replica) -> None:
        """Keep a second model out, if it can only have come from files that changed under a running server.

        A shard on another host may be the first of a rolling update, so it serves, under a version of its own.
        """
        info = replica.info
        others = [other.info.fingerprint for other in self.serving if other.info.num_shards == info.num_shards]
        differs = any(weights_of(other) != weights_of(info.fingerprint) for other in others)
        if replica.is_local:
            files_have_changed = differs
        else:
            is_sure = any(surely_differ_in_weights(other, info.fingerprint) for other in others)
            files_have_changed = is_sure and self.weights_folder is not None
        if files_have_changed and self.is_ready.is_set():
            raise InvalidRequest(
                "It has other weights than the replicas that serve, so the model's files have changed. "
                "Restart the server, or update the weights from a folder"
            )
        if not self._version.covers(info) or differs:
            log.warning(
                f"The shard at {replica.address} has other weights, configuration or release than the others had. "
                f"Its answers have the fingerprint {info.fingerprint} and the weight version "
                f"{self.version_of(info.fingerprint)}"
            )

    async def _restore_adapters(self, replica: Replica) -> None:
        held = {adapter.name: adapter.fingerprint for adapter in replica.info.adapters}
        for name in replica.adapters.keys() - self.adapters.keys():
            await _unload_adapter(replica, name)
        for name, folder in list(self.adapters.items()):
            try:
                if name not in held or held[name] != replica.adapters.get(name):
                    await self._restore_adapter(replica, name, folder)
            except InvalidRequest as error:
                if not self.is_ready.is_set():
                    raise StartupError(f"--lora-adapters {name}: {error}") from None
                if self.serving:
                    raise
                log.error(f"The adapter {name!r} is gone. {error}")
                self.adapters.pop(name, None)

    async def _restore_adapter(self, replica: Replica, name: str, folder: str) -> None:
        """An adapter's fingerprint depends on its layout, so it is compared only with those of equal replicas."""
        before = replica.adapters.get(name)
        await _load_adapter(replica, name, folder)
        equals = [other for other in self.serving if other.info.fingerprint == replica.info.fingerprint]
        if any(other.fingerprint(name) != replica.fingerprint(name) for other in equals):
            replica.adapters[name] = ""  # it holds the name, but is to read the folder again at its next try
            raise InvalidRequest(
                f"{folder} no longer holds the adapter {name!r} that the others have; load it again with `load_inplace`"
            )
        if before and before != replica.adapters[name] and not equals:
            log.warning(f"The adapter {name!r} is not what it was on {replica.address}; {folder} may have changed")

    async def _change(self, change: Callable[[Replica], Awaitable[None]]) -> list[Replica]:
        """Raises unless one succeeds. Gives the others, which serve again once they have caught up."""
        results = await self._on_each(change)
        if not (changed := [replica for replica, result in results.items() if not result]):
            raise next(iter(results.values()))
        behind = [replica for replica in self.replicas if replica not in changed]
        for replica in behind:
            if replica.is_serving:  # any other is stopping or away, and catches up when it joins
                replica.fall_behind()
        return behind

    async def _on_each(self, call: Callable[[Replica], Awaitable[Any]]) -> dict[Replica, Any]:
        """Each one's result or error."""

        async def attempt(replica: Replica) -> object:
            try:
                return await call(replica)
            except TokenloomError as error:
                return error

        replicas = self._some()
        return dict(zip(replicas, await asyncio.gather(*map(attempt, replicas)), strict=True))

    def _some(self) -> list[Replica]:
        if not (serving := self.serving):
            raise Unavailable("The model is not ready: its shard is starting or has failed")
        return serving

    def _describe(self) -> None:
        if serving := self.serving:
            self._info = pb.InfoResponse()
            self._info.CopyFrom(serving[0].info)
            self._info.limits.max_total_tokens = min(replica.info.limits.max_total_tokens for replica in serving)


def total_load(loads: Iterable[pb.Load]) -> dict[str, int]:
    each = list(loads)
    return {field.name: sum(getattr(load, field.name) for load in each) for field in pb.Load.DESCRIPTOR.fields}


async def _drop_once_behind_and_idle(replica: Replica, listener: Listener) -> None:
    await replica.is_behind.wait()
    while listener.is_using(replica):  # noqa: ASYNC110
        await asyncio.sleep(RETRY_S)
    replica.drop()


async def _load_weights(replica: Replica, folder: str) -> None:
    response = await replica.ask("UpdateWeights", pb.UpdateWeightsRequest(folder=folder))
    replica.weights = replica.info.fingerprint = response.fingerprint


async def _load_adapter(replica: Replica, name: str, folder: str) -> None:
    request = pb.LoadAdapterRequest(name=name, folder=folder, replace=True)
    replica.adapters[name] = (await replica.ask("LoadAdapter", request)).fingerprint


async def _unload_adapter(replica: Replica, name: str) -> None:
    with contextlib.suppress(Unavailable, NotFound):  # a shard that has been restarted does not have it
        await replica.ask("UnloadAdapter", pb.UnloadAdapterRequest(name=name), UNLOAD_S)
        replica.adapters.pop(name, None)


async def _look_up(name: str) -> set[str]:
    """Empty if the lookup fails. A host with both kinds of address is one replica, so IPv4 wins."""
    host, _, port = name.rpartition(":")
    try:
        found = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    hosts = {str(entry[4][0]) for entry in found}
    return {f"{host}:{port}" for host in hosts if ":" not in host} or {f"[{host}]:{port}" for host in hosts}
