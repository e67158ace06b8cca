"""Spans, and the ids that follow a request through logs and processes. Only `start` imports OpenTelemetry."""

import re
import threading
import time
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer

    from tokenloom_proto.v1 import shard_pb2 as pb

FLUSH_S = 1.5  # an absent collector holds up an exit no longer
REQUEST_ID = "x-request-id"
MAX_ID_CHARACTERS = 256
_VALID = {
    "traceparent": re.compile(r"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]{0,200})?"),
    "tracestate": re.compile(r"[ -~]{1,512}"),
    REQUEST_ID: re.compile(r"[ -~]+"),
}

Carrier = dict[str, str]  # those three, as HTTP headers or gRPC metadata
current: ContextVar["Span | None"] = ContextVar("span", default=None)  # of the HTTP request or gRPC call being answered
_provider: "TracerProvider | None" = None
_tracer: "Tracer | None" = None


def start(endpoint: str, service_name: str, process: str) -> None:
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    global _provider, _tracer
    resource = Resource.create({"service.name": service_name, "tokenloom.process": process})
    _provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
    _provider.add_span_processor(BatchSpanProcessor(exporter))
    _tracer = _provider.get_tracer("tokenloom")


def is_on() -> bool:
    return _tracer is not None


def flush() -> None:
    """Send the spans that are still held, but wait no longer than `FLUSH_S`."""
    if _provider:
        thread = threading.Thread(target=_provider.force_flush, daemon=True)
        thread.start()
        thread.join(FLUSH_S)


def carrier_of(headers: Mapping[str, str | bytes]) -> Carrier:
    """Pick the ids out of a caller's headers or metadata, and drop those that are malformed."""
    given = {name: str(headers.get(name, "")) for name in _VALID}
    given[REQUEST_ID] = given[REQUEST_ID][:MAX_ID_CHARACTERS]
    return {name: value for name, value in given.items() if _VALID[name].fullmatch(value)}


def current_carrier() -> Carrier:
    span = current.get()
    return span.carrier if span else {}


def write_trace(carrier: Carrier, trace: "pb.Trace") -> None:
    trace.traceparent = carrier.get("traceparent", "")
    trace.tracestate = carrier.get("tracestate", "")
    trace.request_id = carrier.get(REQUEST_ID, "")


def read_trace(trace: "pb.Trace") -> Carrier:
    return carrier_of({"traceparent": trace.traceparent, "tracestate": trace.tracestate, REQUEST_ID: trace.request_id})


class Span:
    """One timed piece of work in a trace. With tracing off, or without a name, it only passes its parent's ids on.

    Times are those of `time.monotonic`, and 0 means now.
    """

    def __init__(
        self, name: str, parent: Carrier, kind: Literal["INTERNAL", "SERVER", "CLIENT"] = "INTERNAL", at: float = 0
    ) -> None:
        self.name = name
        self.carrier = parent  # for its children
        self.attributes: dict[str, str | int] = {}
        self.error = ""  # its kind, never its message, which may quote a user
        self._span = None
        if _tracer and name:
            from opentelemetry import trace
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            w3c = TraceContextTextMapPropagator()
            self.carrier = dict(parent)
            self._span = _tracer.start_span(name, w3c.extract(parent), trace.SpanKind[kind], start_time=_epoch_ns(at))
            w3c.inject(self.carrier, trace.set_span_in_context(self._span))

    def add_phase(self, name: str, start: float, end: float) -> None:
        """Add a child span that is already over."""
        if self._span:
            Span(name, self.carrier, at=start).end(end)

    def end(self, at: float = 0) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            known = {"tokenloom.request_id": self.carrier.get(REQUEST_ID), "error.type": self.error}
            self._span.set_attributes(self.attributes | {name: value for name, value in known.items() if value})
            self._span.set_status(StatusCode.ERROR if self.error else StatusCode.UNSET)
            self._span.update_name(self.name)
            self._span.end(_epoch_ns(at))


def _epoch_ns(at: float) -> int | None:
    """Convert a time of `time.monotonic` to OpenTelemetry's, where None means now."""
    if not at:
        return None
    ago_s = time.monotonic() - at
    return time.time_ns() - int(1e9 * ago_s)
