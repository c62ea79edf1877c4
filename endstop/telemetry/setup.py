"""Setting the SDK up from the standard `OTEL_*` variables, unless the application has done so itself."""

import logging
import os
from functools import cache

from opentelemetry import metrics, trace

log = logging.getLogger("endstop")

# A killed worker loses the spans that it hasn't sent, so they are sent sooner than the SDK's five seconds.
SPAN_DELAY_MS = 200


def is_tracing() -> bool:
    return hasattr(trace.get_tracer_provider(), "add_span_processor")


def is_measuring() -> bool:
    return hasattr(metrics.get_meter_provider(), "force_flush")


@cache
def configure() -> None:
    """Export over OTLP/HTTP if an endpoint is set. Exports run in the background, and are flushed on exit."""
    traces, measures = _wanted("TRACES") and not is_tracing(), _wanted("METRICS") and not is_measuring()
    if not (traces or measures):
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError:
        log.warning("An OTLP endpoint is set, but nothing is exported. Install Endstop's `otel` extra.")
        return
    if os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") == "grpc":
        log.warning("Endstop exports OTLP over HTTP. For gRPC, set the SDK up in a module that the worker loads.")
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "endstop"})
    if traces:
        provider = TracerProvider(resource=resource)
        delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else SPAN_DELAY_MS
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=delay))
        trace.set_tracer_provider(provider)
    if measures:
        reader = PeriodicExportingMetricReader(OTLPMetricExporter())
        metrics.set_meter_provider(MeterProvider(resource=resource, metric_readers=[reader]))


def _wanted(signal: str) -> bool:
    env = os.environ.get
    endpoint = env("OTEL_EXPORTER_OTLP_ENDPOINT") or env(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    disabled = env("OTEL_SDK_DISABLED", "").lower() == "true" or env(f"OTEL_{signal}_EXPORTER") == "none"
    return bool(endpoint) and not disabled
