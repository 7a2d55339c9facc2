"""An OTLP receiver on loopback, over gRPC and HTTP, built on OpenTelemetry's own protos."""

from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.proto.trace.v1 import trace_pb2

from tests.support.services import wait_for


class Span(NamedTuple):
    message: trace_pb2.Span
    attributes: dict
    resource: dict

    @property
    def seconds(self):
        return (self.message.end_time_unix_nano - self.message.start_time_unix_nano) / 1e9


def _value(value):
    if value.HasField("array_value"):
        return list(map(_value, value.array_value.values))
    return getattr(value, value.WhichOneof("value"))


def _dict(attributes):
    return {each.key: _value(each.value) for each in attributes}


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []
        self.received = b""
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_endpoint = f"grpc://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), self._handler())
        self.http_endpoint = f"http://127.0.0.1:{self._http.server_port}/v1/traces"

    def __enter__(self):
        self._grpc.start()
        Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(None).wait()
        self._http.shutdown()
        self._http.server_close()

    def Export(self, request, _context):
        self.received += request.SerializeToString()
        self.spans += [
            Span(span, _dict(span.attributes), _dict(resource.resource.attributes))
            for resource in request.resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]
        return trace_service_pb2.ExportTraceServiceResponse()

    def trace_of(self, request_id):
        """Waits for a request's span, which is the last to end. Returns it and its children."""
        [root] = wait_for(
            lambda: [s for s in self.spans if s.attributes.get("gen_ai.request.id") == request_id]
        )
        return root, [s for s in self.spans if s.message.parent_span_id == root.message.span_id]

    def _handler(self):
        export = self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                if self.path == "/v1/traces":
                    export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200 if self.path == "/v1/traces" else 404)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        return Handler
