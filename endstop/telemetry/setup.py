"""Setting the SDK up from the standard `OTEL_*` variables, unless the application has done so itself."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache

from opentelemetry import metrics, trace

from endstop.exceptions import how_to_install

log = logging.getLogger("endstop")

# A killed worker loses the spans that it hasn't sent, so they are sent sooner than the SDK's five seconds.
SPAN_DELAY_MS = 200
# The seconds that the last exports get when the process exits. The SDK would wait for up to a minute.
EXIT_PATIENCE = 3.0
# An exporter logs each try that fails. While its collector is away, it may say so once in this many seconds.
COMPLAIN_EVERY = 60.0


class _Seldom(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._quiet_until = 0.0

    def filter(self, record: logging.LogRecord) -> bool:
        if is_due := time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + COMPLAIN_EVERY
        return is_due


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
        log.warning("An OTLP endpoint is set, but nothing is exported. %s", how_to_install("otel"))
        return
    if os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") == "grpc":
        log.warning("Endstop exports OTLP over HTTP. For gRPC, set the SDK up in a module that the worker loads.")
    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = Resource.create({"service.name": "endstop"})
    for exporter in (OTLPSpanExporter, OTLPMetricExporter):
        logging.getLogger(exporter.__module__).addFilter(_Seldom())
    shutdowns: list[Callable[[], object]] = []
    if traces:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        delay = None if os.environ.get("OTEL_BSP_SCHEDULE_DELAY") else SPAN_DELAY_MS
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=delay))
        trace.set_tracer_provider(provider)
        shutdowns.append(provider.shutdown)
    if measures:
        reader = PeriodicExportingMetricReader(OTLPMetricExporter())
        meters = MeterProvider(resource=resource, metric_readers=[reader], shutdown_on_exit=False)
        metrics.set_meter_provider(meters)
        shutdowns.append(meters.shutdown)
    _flush_at_exit(shutdowns)


def _flush_at_exit(shutdowns: Sequence[Callable[[], object]]) -> None:
    """Each provider shuts down in a thread, which is left behind if its collector is dead or slow."""
    is_exiting = threading.Event()

    def shut_down_at_exit(shutdown: Callable[[], object]) -> None:
        is_exiting.wait()
        shutdown()

    def flush() -> None:
        is_exiting.set()
        give_up_at = time.monotonic() + EXIT_PATIENCE
        for thread in threads:
            thread.join(max(0, give_up_at - time.monotonic()))
        if any(thread.is_alive() for thread in threads):
            log.warning(
                "The collector didn't take the last traces and metrics in %g s, so they are lost.", EXIT_PATIENCE
            )

    def start_threads() -> None:
        threads[:] = [
            threading.Thread(target=shut_down_at_exit, args=(each,), name="endstop-flush", daemon=True)
            for each in shutdowns
        ]
        for thread in threads:
            thread.start()

    # They are started now, since Python 3.12 starts no thread once it is exiting. A fork copies none of them.
    threads: list[threading.Thread] = []
    start_threads()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=start_threads)
    atexit.register(flush)


def _wanted(signal: str) -> bool:
    env = os.environ.get
    endpoint = env("OTEL_EXPORTER_OTLP_ENDPOINT") or env(f"OTEL_EXPORTER_OTLP_{signal}_ENDPOINT")
    disabled = env("OTEL_SDK_DISABLED", "").lower() == "true" or env(f"OTEL_{signal}_EXPORTER") == "none"
    return bool(endpoint) and not disabled
