"""The gRPC options that both ends must agree on, and how a caller connects to a shard."""

from pathlib import Path

import grpc

MAX_MESSAGE_BYTES = 2**30  # gRPC's own 4 MiB is less than one image's embeddings
MAX_MEDIA_EMBEDDING_BYTES = MAX_MESSAGE_BYTES // 2  # in one prompt, since a sequence travels in one message

OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]

# A shard tells direct callers apart by their connections, and gRPC would have a process's channels share one.
OWN_CONNECTION = ("grpc.use_local_subchannel_pool", 1)

KEEPALIVE_MS = 10_000  # a peer that has vanished is noticed within twice this
PING_OPTIONS = [
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.max_pings_without_data", 0),
]


def open_channel(address: str, trusted: Path | None = None, name: str = "") -> grpc.aio.Channel:
    """Connect to a shard directly, whatever `http_proxy` says, and notice quickly when it comes up or goes.

    With `trusted`, TCP is by TLS, and the certificate must be for `name` or else the address's host.
    """
    retries = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
    options: list[tuple[str, int | str]] = [*OPTIONS, *retries, ("grpc.enable_http_proxy", 0)]
    if address.startswith("unix:"):
        return grpc.aio.insecure_channel(address, options)
    options += [*PING_OPTIONS, OWN_CONNECTION]
    if name:
        options.append(("grpc.default_authority", name))
    if trusted:
        return grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(trusted.read_bytes()), options)
    return grpc.aio.insecure_channel(address, options)


def bearer(key: str | None) -> tuple[tuple[str, str], ...]:
    """Give the metadata with which a call presents this key, if there is one."""
    return (("authorization", f"Bearer {key}"),) if key else ()
