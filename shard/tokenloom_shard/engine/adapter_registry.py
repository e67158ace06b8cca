"""Adapters by name, from their loading until their last sequence has finished."""

from collections.abc import Iterable
from concurrent.futures import Future

from tokenloom_proto.errors import InvalidRequest, NotFound
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.adapters.adapter import Adapter
from tokenloom_shard.engine.commands import RankCommands
from tokenloom_shard.scheduler.sequence import Sequence

MAX_ADAPTERS = 4096
MAX_NAME_CHARACTERS = 256


class AdapterRegistry:
    """Owns the adapters' names, on rank 0, and lists them in `info`.

    An adapter that is unloaded or replaced loses its name at once, and its weights when no sequence uses them.
    """

    def __init__(self, info: pb.InfoResponse, commands: RankCommands) -> None:
        self._info = info
        self._commands = commands
        self._named: dict[str, Adapter] = {}
        self._leaving: dict[int, Future[None]] = {}  # by serial number

    def find(self, name: str) -> Adapter:
        if name not in self._named:
            raise InvalidRequest(f"names {name[:MAX_NAME_CHARACTERS]!r}, which is not loaded", "adapter")
        return self._named[name]

    def load(self, request: pb.LoadAdapterRequest) -> pb.Adapter:
        name = request.name
        if not self._info.limits.max_batch_adapters:
            raise InvalidRequest(
                "Adapters are off: they need a model that generates, --max-loras above 0, and on a GPU, "
                "room for a slot of --max-lora-rank"
            )
        if not 0 < len(name) <= MAX_NAME_CHARACTERS:
            raise InvalidRequest(f"must have 1 to {MAX_NAME_CHARACTERS} characters", "name")
        if name in self._named and not request.replace:
            raise InvalidRequest(f"An adapter named {name!r} is already loaded")
        if len(self._named) + len(self._leaving) >= MAX_ADAPTERS:
            raise InvalidRequest(f"{MAX_ADAPTERS} adapters are loaded; unload some")
        adapter = self._commands.read_adapter(request.folder)
        if name in self._named:
            self.unload(name)
        self._named[name] = adapter
        return self._info.adapters.add(name=name, fingerprint=adapter.fingerprint)

    def unload(self, name: str) -> Future[None]:
        """Take away the adapter's name, and give a future that is done once its weights are gone too."""
        if name not in self._named:
            raise NotFound(f"The adapter {name[:MAX_NAME_CHARACTERS]!r} is not loaded")
        del self._info.adapters[list(self._named).index(name)]
        gone: Future[None] = Future()
        gone.set_running_or_notify_cancel()
        self._leaving[self._named.pop(name).serial] = gone
        return gone

    def drop_unused(self, sequences: Iterable[Sequence]) -> None:
        """Drop the unloaded adapters that none of these sequences uses."""
        if not self._leaving:
            return
        in_use = {sequence.spec.adapter_serial for sequence in sequences}
        for serial in self._leaving.keys() - in_use:
            self._commands.drop_adapter(serial)
            self._leaving.pop(serial).set_result(None)
