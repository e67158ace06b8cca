"""An OTLP collector on a real gRPC port."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.server import wait_for


def _values(attributes):
    return {one.key: getattr(one.value, one.value.WhichOneof("value")) for one in attributes}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.raw = [], b""
        self._server = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._server)
        self.url = f"http://127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(0).wait()

    def Export(self, request, context):
        self.raw += request.SerializeToString()
        self.spans += [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                is_error=span.status.code == span.status.STATUS_CODE_ERROR,
                times=(span.start_time_unix_nano, span.end_time_unix_nano),
                values=_values(span.attributes) | _values(process.resource.attributes),
            )
            for process in request.resource_spans
            for scope in process.scope_spans
            for span in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace(self, id_, count):
        """Waits for that many spans, and gives each by its path."""
        wait_for(lambda: sum(span.trace == id_ for span in self.spans) >= count, 20)
        spans = {span.id: span for span in self.spans if span.trace == id_}

        def path(span):
            return f"{path(spans[span.parent])} > {span.name}" if span.parent in spans else span.name

        return {path(span): span for span in spans.values()}
