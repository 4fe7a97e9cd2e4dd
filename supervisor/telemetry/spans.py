"""Export an OpenTelemetry span for each tool call, by the semantic conventions for MCP.

The tracer provider is not made the global one. That would also export the mcp SDK's spans, which
quote error messages.
"""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import trio
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from supervisor.ipc import parse, to_raw
from supervisor.kernel import Call, CallHandler, Kernel, ToolResult
from supervisor.version import VERSION

METHOD = "tools/call"
CONTEXT_KEYS = ("traceparent", "tracestate")
CONTEXT_BYTES = 1024
FLUSH_SECONDS = 2.0
NOTICE_SECONDS = 300.0

_W3C = TraceContextTextMapPropagator()


@contextmanager
def traced(kernel: Kernel) -> Iterator[None]:
    """Pass every call through the tracing middleware, and flush the spans at the end."""
    failures, logger = _ExportFailures(), logging.getLogger("opentelemetry")
    logger.handlers, logger.propagate = [failures], False
    ours = Resource.create({"service.name": "plugsup", "service.version": VERSION})
    resource = ours.merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    tracer = provider.get_tracer("plugsup", VERSION)

    async def middleware(call: Call, inner: CallHandler) -> ToolResult:
        if failures.take_notice():
            kernel.log_notice("spans are being lost. Check the collector, and the OTEL_ variables")
        return await _in_span(kernel, tracer, inner, call)

    try:
        with kernel.use_middleware(middleware):
            yield
    finally:
        # The exporter retries a collector that is down for longer than anyone waits for an exit.
        flushing = threading.Thread(target=provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(FLUSH_SECONDS)


async def _in_span(kernel: Kernel, tracer: Tracer, inner: CallHandler, call: Call) -> ToolResult:
    """Make the call within a new span, whose context the child finds in `_meta`."""
    attributes = {"mcp.method.name": METHOD, "gen_ai.operation.name": "execute_tool"}
    span = tracer.start_span(METHOD, _parent(call), SpanKind.SERVER, attributes)
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, set_span_in_context(span))
    meta = {key: value for key, value in call.meta.items() if key not in CONTEXT_KEYS}
    meta |= {key: to_raw(value) for key, value in carrier.items()}
    registered = kernel.registered_tool(call.tool)
    try:
        result = await inner(msgspec.structs.replace(call, meta=meta))
        if result.error:
            span.set_attribute("rpc.response.status_code", str(result.error.code))
        if result.is_error:
            _mark_failed(span, str(result.error.code) if result.error else "tool_error")
        return result
    except BaseException as error:
        kind = "cancelled" if isinstance(error, trio.Cancelled) else type(error).__name__
        _mark_failed(span, kind)
        raise
    finally:
        # Only a real tool is named in the span: any other name is the client's own text.
        if registered := registered or kernel.registered_tool(call.tool):
            span.update_name(f"{METHOD} {call.tool}")
            span.set_attribute("gen_ai.tool.name", call.tool)
            span.set_attribute("plugsup.plugin", registered.tool.plugin)
        span.end()


def _parent(call: Call) -> Context:
    """The trace context that the client sent in `_meta`."""
    given = {key: call.meta[key] for key in CONTEXT_KEYS if key in call.meta}
    values = {key: parse(raw, str) for key, raw in given.items() if len(raw) <= CONTEXT_BYTES}
    return _W3C.extract({key: text for key, text in values.items() if isinstance(text, str)})


def _mark_failed(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


class _ExportFailures(logging.Handler):
    """Swallows OpenTelemetry's log, and notes only that it has warned.

    That log quotes clients' text and headers, and writing it to stderr could block.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._has_warned = False
        self._noticed_at = -math.inf

    def emit(self, record: logging.LogRecord) -> None:
        if not record.name.startswith("opentelemetry.trace"):  # That is of a client's bad context.
            self._has_warned = True

    def take_notice(self) -> bool:
        """Whether to tell the user now. True at most once in NOTICE_SECONDS."""
        if not self._has_warned or time.monotonic() < self._noticed_at + NOTICE_SECONDS:
            return False
        self._has_warned, self._noticed_at = False, time.monotonic()
        return True
