"""OpenTelemetry tracing. The library is imported only if an endpoint is set."""

import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fireyard.model.ids import redact_api_keys
from fireyard.serving import logs

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

REQUEST_ID_HEADER = "x-request-id"

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
_tracer: "Tracer | None" = None


def start_tracing(service: str) -> None:
    """Export spans over OTLP, if the standard environment variables name an endpoint."""
    global _tracer
    if not any(map(os.environ.get, _ENDPOINTS)):
        return
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider(resource=Resource.create({"service.name": service}))
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("fireyard")


@contextmanager
def span(
    name: str, caller: Mapping[str, str] | None = None, **attributes: str
) -> Iterator["Span | None"]:
    """Run the block in a span, or yield None if tracing is off.

    With `caller`, a request's headers, the span is a server span in the caller's trace. API keys
    are redacted from a recorded exception.
    """
    if _tracer is None:
        yield None
        return
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanKind, StatusCode
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent, kind = None, SpanKind.INTERNAL
    if caller is not None:
        parent, kind = TraceContextTextMapPropagator().extract(caller, Context()), SpanKind.SERVER
    with _tracer.start_as_current_span(
        name, parent, kind, attributes, record_exception=False, set_status_on_exception=False
    ) as started:
        logs.bind(trace_id=f"{started.get_span_context().trace_id:032x}")
        try:
            yield started
        except Exception as error:
            message = redact_api_keys(str(error))
            stack = redact_api_keys(traceback.format_exc())
            cleaned = {"exception.message": message, "exception.stacktrace": stack}
            started.record_exception(error, cleaned)
            started.set_status(StatusCode.ERROR, f"{type(error).__name__}: {message}")
            raise


def outgoing_headers() -> dict[str, str]:
    """Return the headers that tie a call to another component to the current request."""
    headers = {REQUEST_ID_HEADER: request_id} if (request_id := logs.request_id()) else {}
    if _tracer:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(headers)
    return headers
