import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness.waiting import eventually

TRACE, CALLER = "ab" * 16, "cd" * 8


@pytest.fixture
def collector():
    spans = []

    class Receive(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
                facts = {it.key: it.value.string_value for it in batch.resource.attributes}
                found = [span for scope in batch.scope_spans for span in scope.spans]
                spans.extend((facts["service.name"], span) for span in found)
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receive) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


@pytest.mark.slow
def test_a_callers_trace_runs_through_control_to_the_worker(collector, spare_platform):
    url, spans = collector
    platform = spare_platform(pools="{}")
    platform.env |= {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "no_proxy": "127.0.0.1"}
    platform.up()

    with platform.http() as api:
        api.post("/v1/sandboxes", headers={"traceparent": f"00-{TRACE}-{CALLER}-01"})

    def chain():
        below = {
            s.parent_span_id.hex(): (name, s) for name, s in spans if s.trace_id.hex() == TRACE
        }
        found, parent = [], CALLER
        while parent in below:
            service, span = below[parent]
            found.append((service.removeprefix("fireyard-"), span.name))
            parent = span.span_id.hex()
        return found

    expected = [("control", "create_sandbox"), ("control", "create"), ("worker", "start")]
    eventually(lambda: chain() == expected, explain=chain)
    eventually(lambda: TRACE in (platform.data_dir / "logs/worker-1.log").read_text())
