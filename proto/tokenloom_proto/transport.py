"""gRPC options that both ends must agree on."""

import grpc

MAX_MESSAGE_BYTES = 2**30  # gRPC's own 4 MiB is less than one image's embeddings

OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]


def open_channel(address: str) -> grpc.aio.Channel:
    """Connect to a shard directly, whatever `http_proxy` says, and notice quickly when it comes up."""
    retries = [("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100)]
    return grpc.aio.insecure_channel(address, [*OPTIONS, *retries, ("grpc.enable_http_proxy", 0)])
