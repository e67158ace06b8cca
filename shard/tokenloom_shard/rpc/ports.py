"""Listens on the router's socket and the public ports, and stops in order."""

import asyncio
import contextlib
import logging
import signal
import ssl
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenloom_proto import tracing, transport
from tokenloom_proto.errors import StartupError
from tokenloom_proto.ports import open_port
from tokenloom_proto.tgi import generate_pb2_grpc
from tokenloom_proto.v1 import shard_pb2_grpc
from tokenloom_shard.engine.engine import Engine
from tokenloom_shard.media.worker import MediaWorker
from tokenloom_shard.rpc.access import Keys
from tokenloom_shard.rpc.generation import Generator
from tokenloom_shard.rpc.parsing import PacedParsing
from tokenloom_shard.rpc.run_folder import restore_run_folder
from tokenloom_shard.rpc.service import ShardService
from tokenloom_shard.rpc.spans import CallSpans
from tokenloom_shard.rpc.streams import Streams
from tokenloom_shard.rpc.tgi import TgiService
from tokenloom_shard.settings import GrpcSettings

log = logging.getLogger(__name__)

SHARD, TGI = "tokenloom.v1.Shard", "generate.v3.TextGenerationService"
SOCKET_CHECK_S = 1
PORT_OPTIONS = [
    *transport.OPTIONS,
    ("grpc.so_reuseport", 0),  # or two servers would share a port in silence
    *transport.PING_OPTIONS,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", transport.KEEPALIVE_MS // 2),  # of the clients' pings
]


def check_ports(settings: GrpcSettings) -> None:
    """Before the model loads, and in words that gRPC would not find."""
    if bool(settings.grpc_tls_cert) != bool(settings.grpc_tls_key):
        raise StartupError("--grpc-tls-cert and --grpc-tls-key must be given together")
    if settings.grpc_tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.grpc_tls_cert, settings.grpc_tls_key, "")
        except OSError as error:
            raise StartupError(f"--grpc-tls-cert and --grpc-tls-key are not a PEM pair: {error}") from None
    with contextlib.ExitStack() as held:
        for flag, port in (("--grpc-port", settings.grpc_port), ("--tgi-grpc-port", settings.tgi_grpc_port)):
            if port is not None:
                held.enter_context(open_port(settings.hostname, port, flag))


def serve(
    engine: Engine,
    folder: Path,
    address: str,
    settings: GrpcSettings,
    on_ready: Callable[[], None],
    media: MediaWorker | None = None,
) -> None:
    """Answer gRPC on a new thread, and run the engine on this one. Returns after SIGTERM, once sequences have ended."""
    streams, stopping = Streams(engine, settings), asyncio.Event()
    generator = Generator(streams, folder, engine.info, settings)
    started: Future[asyncio.AbstractEventLoop] = Future()

    async def run() -> None:
        ports = Ports(settings)
        try:
            service = ShardService(engine, streams, generator, media, settings)
            if address:
                shard_pb2_grpc.add_ShardServicer_to_server(service, ports.private(address))
            if settings.grpc_port is not None:
                shard_pb2_grpc.add_ShardServicer_to_server(service, ports.public("gRPC", settings.grpc_port, SHARD))
            if engine.transfers:
                engine.transfers.start()
            if settings.tgi_grpc_port is not None:
                server = ports.public("TGI gRPC", settings.tgi_grpc_port, TGI)
                adapter = TgiService(streams, generator, engine.info, settings, ports.addresses["TGI gRPC"])
                generate_pb2_grpc.add_TextGenerationServiceServicer_to_server(adapter, server)
            await ports.start()
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(asyncio.get_running_loop())
        sweeper = asyncio.create_task(streams.sweep())
        keeper = asyncio.create_task(_keep_socket(address, service, ports))
        await stopping.wait()
        keeper.cancel()
        await ports.health.enter_graceful_shutdown()
        await streams.drain()
        sweeper.cancel()
        await asyncio.gather(*(server.stop(grace=1) for server in ports.servers))
        engine.inbox.put(sys.exit)
        await asyncio.Future()  # the engine may yet deliver a step

    threading.Thread(target=uvloop.run, args=[run()], daemon=True).start()
    loop = started.result()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(stopping.set))
    on_ready()
    with contextlib.suppress(SystemExit):
        engine.run(lambda outputs: loop.call_soon_threadsafe(streams.deliver, outputs))


async def _keep_socket(address: str, service: ShardService, ports: "Ports") -> None:
    """Listen anew if the private socket is removed. Open connections outlast it, but nobody could make another."""
    path = Path(address.removeprefix("unix:"))
    while address.startswith("unix:"):
        await asyncio.sleep(SOCKET_CHECK_S)
        try:
            if path.exists():  # noqa: ASYNC240
                continue
            restore_run_folder(path.parent)
            server = ports.private(address)
        except (StartupError, OSError, RuntimeError) as error:
            log.error(f"{path} was removed, and cannot be made again: {error}")
            return
        shard_pb2_grpc.add_ShardServicer_to_server(service, server)
        await server.start()
        log.info(f"{path} was removed, and has been made again")


class Ports:
    """A server for each address, since keys and services are a server's."""

    def __init__(self, settings: GrpcSettings) -> None:
        self.health = health.aio.HealthServicer()
        self.servers: list[grpc.aio.Server] = []
        self.addresses: dict[str, str] = {}  # of the public ones, by label
        self._settings = settings
        self._services: set[str] = set()
        self._interceptors: list[grpc.aio.ServerInterceptor] = [PacedParsing()]
        if tracing.is_on():
            self._interceptors.append(CallSpans())

    def private(self, address: str) -> grpc.aio.Server:
        server = self._add(grpc.aio.server(options=transport.OPTIONS, interceptors=self._interceptors), SHARD)
        server.add_insecure_port(address)
        return server

    def public(self, label: str, port: int, service: str) -> grpc.aio.Server:
        settings = self._settings
        interceptors = [Keys(settings), *self._interceptors]
        server = self._add(grpc.aio.server(options=PORT_OPTIONS, interceptors=interceptors), service)
        host = f"[{settings.hostname}]" if ":" in settings.hostname else settings.hostname
        try:
            if settings.grpc_tls_cert and settings.grpc_tls_key:
                pair = (settings.grpc_tls_key.read_bytes(), settings.grpc_tls_cert.read_bytes())
                port = server.add_secure_port(f"{host}:{port}", grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise StartupError(f"Cannot listen for {label} on {host} port {port}") from None
        self.addresses[label] = f"{host}:{port}"
        return server

    async def start(self) -> None:
        for service in self._services:
            await self.health.set(service, health_pb2.HealthCheckResponse.SERVING)
        for server in self.servers:
            await server.start()
        for label, address in self.addresses.items():
            log.info(f"{label} at {address}")

    def _add(self, server: grpc.aio.Server, service: str) -> grpc.aio.Server:
        health_pb2_grpc.add_HealthServicer_to_server(self.health, server)
        reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        self.servers.append(server)
        self._services.add(service)
        return server
