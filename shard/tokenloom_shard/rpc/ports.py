"""Listens on the router's private socket and on the public ports."""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import Callable
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from tokenloom_proto import tracing, transport
from tokenloom_proto.errors import StartupError
from tokenloom_proto.ports import open_port
from tokenloom_proto.tgi import generate_pb2_grpc
from tokenloom_proto.v1 import shard_pb2_grpc
from tokenloom_shard.rpc.access import SHARD_SERVICE, Keys
from tokenloom_shard.rpc.parsing import PacedParsing
from tokenloom_shard.rpc.run_folder import restore_run_folder
from tokenloom_shard.rpc.spans import CallSpans
from tokenloom_shard.settings import GrpcSettings

log = logging.getLogger(__name__)

TGI_SERVICE = "generate.v3.TextGenerationService"
STOP_GRACE_S = 1  # for calls to write their last messages
SOCKET_CHECK_S = 1
PORT_OPTIONS = [
    *transport.OPTIONS,
    ("grpc.so_reuseport", 0),  # or two servers would share a port in silence
    *transport.PING_OPTIONS,
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", transport.KEEPALIVE_MS // 2),  # of the clients' pings
]


def check_ports(settings: GrpcSettings) -> None:
    """Refuse a busy port or a bad certificate before the model loads, and more clearly than gRPC would."""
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


class Ports:
    """Owns a gRPC server for each address, since in gRPC the keys and services belong to a server, not to a port.

    Every server also answers health checks and reflection. It is made and used on the gRPC thread.
    """

    def __init__(self, settings: GrpcSettings, service: shard_pb2_grpc.ShardServicer, keys: Keys) -> None:
        self._settings = settings
        self._keys = keys
        self._service = service
        self._health = health.aio.HealthServicer()
        self._servers: list[grpc.aio.Server] = []
        self._service_names: set[str] = set()
        self._public_addresses: dict[str, str] = {}  # by what the log calls the port
        self._interceptors: list[grpc.aio.ServerInterceptor] = [PacedParsing()]
        if tracing.is_on():
            self._interceptors.append(CallSpans())

    @property
    def is_public(self) -> bool:
        return bool(self._public_addresses)

    def add_private(self, address: str) -> grpc.aio.Server:
        """Offer the shard's API to this host's router, which needs no key."""
        server = grpc.aio.server(options=transport.OPTIONS, interceptors=self._interceptors)
        self._register(server, SHARD_SERVICE)
        server.add_insecure_port(address)
        shard_pb2_grpc.add_ShardServicer_to_server(self._service, server)
        return server

    def add_public(self, port: int) -> None:
        server, _ = self._open_port("gRPC", port, SHARD_SERVICE)
        shard_pb2_grpc.add_ShardServicer_to_server(self._service, server)

    def add_tgi(
        self, port: int, make_service: Callable[[str], generate_pb2_grpc.TextGenerationServiceServicer]
    ) -> None:
        """`make_service` is given the address that was bound, which TGI's service reports to its client."""
        server, address = self._open_port("TGI gRPC", port, TGI_SERVICE)
        generate_pb2_grpc.add_TextGenerationServiceServicer_to_server(make_service(address), server)

    async def start(self) -> None:
        for name in self._service_names:
            await self._health.set(name, health_pb2.HealthCheckResponse.SERVING)
        for server in self._servers:
            await server.start()
        for label, address in self._public_addresses.items():
            log.info(f"{label} at {address}")

    async def keep_socket(self, address: str) -> None:
        """Listen anew if the private socket is removed. Open connections outlast it, but nobody could make another."""
        if not address.startswith("unix:"):
            return
        path = Path(address.removeprefix("unix:"))
        while True:
            await asyncio.sleep(SOCKET_CHECK_S)
            try:
                if path.exists():  # noqa: ASYNC240
                    continue
                restore_run_folder(path.parent)
                server = self.add_private(address)
            except (StartupError, OSError, RuntimeError) as error:
                log.error(f"{path} was removed, and cannot be made again: {error}")
                return
            await server.start()
            log.info(f"{path} was removed, and has been made again")

    async def report_stopping(self) -> None:
        """Answer health checks with NOT_SERVING from now on."""
        await self._health.enter_graceful_shutdown()

    async def stop(self) -> None:
        await asyncio.gather(*(server.stop(grace=STOP_GRACE_S) for server in self._servers))

    def _open_port(self, label: str, port: int, service_name: str) -> tuple[grpc.aio.Server, str]:
        """Give a server that asks for keys, and the address that it is bound to."""
        settings = self._settings
        server = grpc.aio.server(options=PORT_OPTIONS, interceptors=[self._keys, *self._interceptors])
        self._register(server, service_name)
        host = f"[{settings.hostname}]" if ":" in settings.hostname else settings.hostname
        try:
            if settings.grpc_tls_cert and settings.grpc_tls_key:
                pair = (settings.grpc_tls_key.read_bytes(), settings.grpc_tls_cert.read_bytes())
                bound_port = server.add_secure_port(f"{host}:{port}", grpc.ssl_server_credentials([pair]))
            else:
                bound_port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise StartupError(f"Cannot listen for {label} on {host} port {port}") from None
        address = f"{host}:{bound_port}"
        self._public_addresses[label] = address
        return server, address

    def _register(self, server: grpc.aio.Server, service_name: str) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection([service_name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        self._servers.append(server)
        self._service_names.add(service_name)
