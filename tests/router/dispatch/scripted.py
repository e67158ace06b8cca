"""Shards whose answers a test writes, behind the router's real dispatching."""

import asyncio
import contextlib
from types import SimpleNamespace

import grpc

from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_proto.v1.shard_pb2_grpc import add_ShardServicer_to_server
from tokenloom_router.dispatch.dispatcher import Dispatcher
from tokenloom_router.dispatch.fleet import Fleet
from tokenloom_router.dispatch.queue import Queue
from tokenloom_router.dispatch.replica import Replica
from tokenloom_router.dispatch.supervisor import FleetSupervisor
from tokenloom_router.dispatch.synchronizer import Synchronizer
from tokenloom_router.settings import RouterSettings


class RecordingClient:
    """Stands in for a `ShardClient`, for tests that hand the dispatcher its outputs themselves."""

    def __init__(self):
        self.got = []

    def prefill(self, sequences):
        self.got += sequences


def serving_replica(fingerprint="a", role="both", **limits):
    client = RecordingClient()
    replica = Replica(str(id(client)), client)
    limits = {"max_batch_size": 8, "max_stream_sequences": 64, "max_total_tokens": 99} | limits
    replica.info = pb.InfoResponse(fingerprint=fingerprint, role=role, limits=limits)
    replica.start_serving()
    return replica


def dispatcher_over(replicas):
    """Those of the replicas that serve have joined it."""
    fleet = Fleet(replicas)
    dispatcher = Dispatcher(fleet, Queue(100))
    for replica in fleet.serving:
        dispatcher.on_joined(replica)
    return dispatcher


@contextlib.asynccontextmanager
async def scripted_shard(interceptors=(), **methods):
    """Gives the address of a gRPC server that has only these methods."""

    async def missing(request, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED, "not scripted")

    names = pb.DESCRIPTOR.services_by_name["Shard"].methods_by_name
    server = grpc.aio.server(interceptors=interceptors)
    add_ShardServicer_to_server(SimpleNamespace(**dict.fromkeys(names, missing) | methods), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        await server.stop(None)


@contextlib.asynccontextmanager
async def supervised(entries, **settings):
    """Gives a fleet that is kept connected to these addresses, and its synchronizer."""
    fleet = Fleet()
    synchronizer = Synchronizer(fleet, {})
    supervisor = FleetSupervisor(fleet, synchronizer, Dispatcher(fleet, Queue(8)), RouterSettings(**settings))
    running = asyncio.create_task(supervisor.run(entries))
    try:
        yield fleet, synchronizer
    finally:
        running.cancel()
        await asyncio.wait([running])


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
