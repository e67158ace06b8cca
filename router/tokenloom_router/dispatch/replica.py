"""One shard group, as the router sees it."""

import asyncio
from typing import NamedTuple

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_router.dispatch.shard_client import ShardClient


class Fingerprints(NamedTuple):
    """What decides the bits of a sequence's answer on a replica."""

    model: str
    adapter: str  # empty if the sequence has none


class Replica:
    """The state of the shard group at one address. It outlasts that group's restarts.

    The `Synchronizer` writes what it holds: `info`, `updated_weights` and `adapters`. The `FleetSupervisor` writes
    `is_leaving` and `is_stuck`. Whether it serves changes only through the methods here.
    """

    def __init__(self, address: str, client: ShardClient) -> None:
        self.address = address
        self.client = client
        self.is_local = address.startswith("unix:")  # our own launcher has started it

        self.info = pb.InfoResponse()  # from when it last joined
        # These are the fingerprints of what the router has had it load, for as long as that is current.
        self.updated_weights = ""
        self.adapters: dict[str, str] = {}

        self.is_serving = False  # it has joined, and takes new sequences unless it is leaving
        self.is_leaving = False  # its address has gone from DNS
        self.is_stuck = False  # it is connected, but its engine does not answer
        self.condemned_instance: str | None = None  # the start of it that the audit has last found wrong
        self._is_behind = asyncio.Event()

    @property
    def is_prefill(self) -> bool:
        return self.info.role == "prefill"

    @property
    def is_condemned(self) -> bool:
        return self.info.instance == self.condemned_instance

    def fingerprints(self, adapter: str) -> Fingerprints:
        return Fingerprints(self.info.fingerprint, self.adapters.get(adapter, ""))

    def start_serving(self) -> None:
        self.is_serving = True

    def stop_serving(self) -> None:
        """Takes nothing new from now on. The running sequences may finish."""
        self.is_serving = False

    def fall_behind(self) -> None:
        """Stops serving because it has missed a change. It is to join again once its sequences have ended."""
        self.stop_serving()
        self._is_behind.set()

    async def wait_until_behind(self) -> None:
        await self._is_behind.wait()

    def condemn(self) -> None:
        """Drops it, and keeps it from joining again until it has restarted."""
        self.condemned_instance = self.info.instance
        self.drop()

    def drop(self) -> None:
        """Stops serving and ends its stream, and so all its sequences."""
        self.stop_serving()
        self._is_behind.clear()
        self.client.end_stream()
