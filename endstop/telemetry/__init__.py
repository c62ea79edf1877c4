"""OpenTelemetry traces and metrics, after the GenAI conventions. With no SDK set up, all of it is a no-op."""

from endstop.telemetry.setup import configure
from endstop.telemetry.spans import close_run, current, observe, open_run, samples_by_default, sending

__all__ = ["close_run", "configure", "current", "observe", "open_run", "samples_by_default", "sending"]
