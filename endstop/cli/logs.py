"""Logs, as text or JSON Lines. A record that is made during a step carries the id of its run."""

import json
import logging
import os
import select
import stat
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from typing import Any, Literal

from endstop.cli.display.output import note, safe

Format = Literal["text", "json"]
Level = Literal["debug", "info", "warning", "error"]

# They log every request, and at debug level its content and headers.
CHATTY = ("anthropic", "openai", "httpx", "httpx2", "httpcore", "httpcore2", "mcp")
STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
# The seconds that a record waits for room in a full pipe.
PIPE_PATIENCE = 0.5


class Formatter(logging.Formatter):
    def __init__(self, format: Format) -> None:
        super().__init__()
        self._as_json = format == "json"

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields: dict[str, Any] = {
            "time": time.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "run_id": _run_id(record),
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        if self._as_json:
            extra = {k: v for k, v in vars(record).items() if k not in STANDARD and "temporal_" not in k}
            return json.dumps(fields | extra | fields, default=str)
        run = f" [{fields['run_id']}]" if fields["run_id"] else ""
        line = "{time} {level:7} {logger}{run}: {message}".format(run=run, **fields)
        # Indented, the lines of a tool's message can't pass for records.
        return safe(f"{line}\n{fields.get('exception', '')}".rstrip()).replace("\n", "\n    ")


class Handler(logging.Handler):
    """Writes to whatever stderr is now, since the live view stands in for it.

    If that is a pipe whose reader has stopped reading, records are dropped. A write would block for good, and so would
    each thread that logs after it, among them the one that a worker polls from.
    """

    def __init__(self) -> None:
        super().__init__()
        self._dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = f"{self.format(record)}\n"
            if (pipe := _stderr_if_a_pipe()) is None:
                sys.stderr.write(text)
                sys.stderr.flush()
                return
            if self._dropped:  # The line break ends any record that was cut off.
                text = f"\n{self.format(self._record_of_the_dropped())}\n{text}"
            is_written = _write(pipe, text.encode(sys.stderr.encoding, "backslashreplace"), wait=not self._dropped)
            self._dropped = 0 if is_written else self._dropped + 1
        except Exception:
            self.handleError(record)

    def _record_of_the_dropped(self) -> logging.LogRecord:
        message = f"Log records were dropped while nothing read the log: {self._dropped}."
        return logging.LogRecord("endstop", logging.WARNING, __file__, 0, message, None, None)


def _stderr_if_a_pipe() -> int | None:
    """A socket counts too, since systemd gives its services one."""
    with suppress(OSError, ValueError, AttributeError):  # It is no file at all.
        mode = os.fstat(descriptor := sys.stderr.fileno()).st_mode
        if hasattr(select, "poll") and (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            return descriptor
    return None


def _write(pipe: int, data: bytes, *, wait: bool) -> bool:
    """False if it ran out of room. A pipe that has any room takes `PIPE_BUF` bytes without blocking."""
    room = select.poll()
    room.register(pipe, select.POLLOUT)
    while data and room.poll(1000 * PIPE_PATIENCE if wait else 0):
        data, wait = data[os.write(pipe, data[: select.PIPE_BUF]) :], True
    return not data


class Notes(logging.Handler):
    """What a listing leaves out is said even by a command that keeps no log."""

    def emit(self, record: logging.LogRecord) -> None:
        if not any(isinstance(each, Handler) for each in logging.getLogger().handlers):
            note(record.getMessage())


def configure(format: Format = "text", level: Level = "info") -> None:
    """Log to stderr, in place of any other handler that writes there."""
    handler, root = Handler(), logging.getLogger()
    handler.setFormatter(Formatter(format))
    others = [each for each in root.handlers if type(each) not in (logging.StreamHandler, Handler)]
    root.handlers = [*others, handler]
    root.setLevel(level.upper())
    logging.captureWarnings(True)
    for name in CHATTY:
        logging.getLogger(name).setLevel(max(logging.WARNING, root.level))


@cache
def adopt_temporal() -> None:
    """Make Temporal's Rust core log through Python, and keep it and Endstop quiet unless logs are set up."""
    from temporalio import activity, runtime, workflow

    for name in ("temporalio", "endstop"):
        logging.getLogger(name).addHandler(logging.NullHandler())
    logging.getLogger("endstop.listing").addHandler(Notes())
    activity.logger.activity_info_on_message = workflow.logger.workflow_info_on_message = False
    forwarding = runtime.LogForwardingConfig(
        logging.getLogger("temporalio.core"), append_target_to_name=False, prepend_target_on_message=False
    )
    logs = runtime.LoggingConfig(runtime.LoggingConfig.default.filter, forwarding)
    with suppress(RuntimeError):  # The user's module has set a runtime of its own.
        runtime.Runtime.set_default(runtime.Runtime(telemetry=runtime.TelemetryConfig(logging=logs)))


def _run_id(record: logging.LogRecord) -> str | None:
    """Steps hand their context on to the user's threads and tasks, so this finds a tool's run too."""
    from temporalio import activity

    if activity.in_activity():
        return activity.info().workflow_id
    said = getattr(record, "temporal_workflow", None) or getattr(record, "temporal_activity", None) or {}
    return said.get("workflow_id") or getattr(record, "run_id", None)
