"""Spans that are recorded, and sent over OTLP from a background thread."""

from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.runtime.span import NO_SPAN, Attributes, Span

_W3C = TraceContextTextMapPropagator()


class Exporter:
    def __init__(self, endpoint: str, resource: Mapping[str, str]) -> None:
        self._provider = TracerProvider(resource=Resource.create(resource), shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = self._provider.get_tracer("kvrelay")

    def start(self, name: str, traceparent: str, attributes: Attributes) -> Span:
        parent = _W3C.extract({"traceparent": traceparent})
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, _named(attributes))
        return _Recorded(self._tracer, span) if span.is_recording() else NO_SPAN

    def shutdown(self) -> None:
        self._provider.shutdown()


class _Recorded(Span):
    def __init__(self, tracer: trace.Tracer, span: trace.Span) -> None:
        self._tracer = tracer
        self._span = span
        self._context = trace.set_span_in_context(span)
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, self._context)
        self.traceparent = carrier["traceparent"]
        self.trace_id = trace.format_trace_id(span.get_span_context().trace_id)

    def child(self, name: str, attributes: Attributes | None = None) -> Span:
        span = self._tracer.start_span(name, self._context, attributes=_named(attributes))
        return _Recorded(self._tracer, span)

    def event(self, name: str) -> None:
        self._span.add_event(name)

    def end(self, attributes: Attributes | None = None, error: str | None = None) -> None:
        self._span.set_attributes(_named(attributes))
        if error is not None:
            self._span.set_status(trace.StatusCode.ERROR, error)
        self._span.end()


def _named(attributes: Attributes | None) -> dict[str, str | int | float]:
    items = attributes.items() if attributes else ()
    return {f"kvrelay.{name}": value for name, value in items if value is not None}
