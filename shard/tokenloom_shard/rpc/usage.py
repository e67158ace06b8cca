"""What direct callers have used: a log line for each request, and totals by key for the router's metrics."""

import time

import grpc

from tokenloom_proto.request_line import RequestLine
from tokenloom_proto.v1 import shard_pb2 as pb
from tokenloom_shard.rpc.callers import Call

COUNTED_METHODS = {"Generate", "Prefill", "Pool"}  # they bring sequences
LOGGED_METHODS = {*COUNTED_METHODS, "Encode", "Prepare"}  # the others only steer or ask, and are logged if refused


class Usage:
    """Owns each key's totals since the shard started. It lives on the gRPC thread."""

    def __init__(self, model_id: str, logs_requests: bool) -> None:
        self.totals: dict[str, pb.KeyUsage] = {}  # by the key's name
        self._model_id = model_id
        self._logs_requests = logs_requests

    def on_call_ended(self, call: Call) -> None:
        """Record a call that no request stands for, as when it was refused."""
        if call.is_routers or call.has_request:
            return
        if call.error or call.method in LOGGED_METHODS:
            line = RequestLine(status=call.status.name)
            if call.error:
                line.note_error(call.error)
            elif call.status != grpc.StatusCode.OK:
                note_dropped(line)
            self.record(call, line)

    def record(self, call: Call, line: RequestLine) -> None:
        """Add what the call knows to a line that says how a request has ended, and then count and log it."""
        line.id = call.request_id
        line.route = call.route
        line.model = self._model_id
        line.key = call.key.name if call.key else None
        line.client = call.host or None
        line.seconds = time.monotonic() - call.started_at
        if line.key and call.method in COUNTED_METHODS:
            totals = self.totals.setdefault(line.key, pb.KeyUsage())
            totals.requests[line.outcome] += 1
            totals.prompt_tokens += line.prompt_tokens or 0
            totals.cached_tokens += line.cached_tokens or 0
            totals.generated_tokens += line.generated_tokens or 0
        if self._logs_requests:
            line.log()


def note_dropped(line: RequestLine) -> None:
    line.status = grpc.StatusCode.CANCELLED.name
    line.outcome = "dropped"
    line.reason = "client_left"
