"""Who makes a call, and what that means for the sequences which it brings."""

import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from urllib.parse import unquote

import grpc

from tokenloom_proto.errors import TokenloomError
from tokenloom_proto.key_file import NO_KEY, Key
from tokenloom_proto.keys import salt_in_group
from tokenloom_proto.v1 import shard_pb2 as pb


@dataclass(frozen=True)
class Caller:
    """A router, or one connection of a direct caller.

    Direct callers share the shard by owner, and an owner's connections share its part. So more calls buy a connection
    nothing, and more connections buy an owner nothing.
    """

    owner: str = ""  # the key's name on a server with a key file, and else one made of the host
    client: str = ""  # the connection's host:port. Empty for a router
    key: Key = NO_KEY

    @property
    def is_direct(self) -> bool:
        return bool(self.client)

    @property
    def path(self) -> tuple[str, str]:
        """Its place in the tree of those who share something."""
        return self.owner, self.client

    def claim(self, sequence: pb.Sequence, request: int) -> None:
        """Put a direct caller's sequence in its share and its key's cache, and in `request` unless it names its own."""
        share = pb.Share(
            owner=self.owner,
            client=self.client,
            request=sequence.share.request or request,
            crosses_priority=self.key.crosses_priority,
            background=sequence.share.background,  # which only lowers it
            num_sequences=sequence.share.num_sequences,
        )
        sequence.share.CopyFrom(share)
        sequence.cache_salt = salt_in_group(self.key.cache_group, sequence.cache_salt)


ROUTER = Caller()


@dataclass
class Call:
    """What is known of one call on a public port. It is filled in as the call goes on."""

    route: str = ""
    request_id: str | None = None
    started_at: float = field(default_factory=time.monotonic)
    key: Key | None = None  # None until the call has been let in, or has shown a valid key
    is_routers: bool = False
    shares_by_key: bool = False
    client: str = ""  # as host:port. gRPC tells this only to the call's handler
    has_request: bool = False  # it has queued sequences, whose request is recorded in its place
    error: TokenloomError | None = None
    status: grpc.StatusCode = grpc.StatusCode.CANCELLED  # until it is answered

    @property
    def method(self) -> str:
        return self.route.rpartition("/")[2]

    @property
    def host(self) -> str:
        return self.client.rpartition(":")[0].strip("[]")

    def note_peer(self, peer: str) -> None:
        """Take the client from gRPC's name for it, such as `ipv4:10.0.0.1:5000`."""
        self.client = unquote(peer.partition(":")[2]) or "unknown"

    def caller(self, peer: str) -> Caller:
        assert self.key
        if self.is_routers:
            return ROUTER
        self.note_peer(peer)
        owner = self.key.name if self.shares_by_key else f"grpc {self.host}"  # no key's name has a space
        return Caller(owner, self.client, self.key)


current_call: ContextVar[Call | None] = ContextVar("call", default=None)  # None on the private socket


def caller_of(peer: str) -> Caller:
    """Say who makes the call that is being answered. `peer` is gRPC's name for its other end."""
    if peer.startswith("unix:"):
        return ROUTER
    call = current_call.get() or Call(key=NO_KEY)
    return call.caller(peer)
