"""Sending a signal to a run, and finding in its journal what the run made of it."""

import math
import time
import uuid
from typing import Any

from pydantic_core import from_json, to_json

from endstop.exceptions import ControlError, RunNotFoundError, ServerError
from endstop.loop import admission
from endstop.loop.versions import latest
from endstop.records import signals
from endstop.records.events import Decided, Delivered, SignalRefused, Steered
from endstop.records.result import Pending
from endstop.runs.reading.cache import SizedCache
from endstop.runs.reading.follower import await_change
from endstop.runs.reading.patience import insistent
from endstop.runs.reading.reader import Reader, translated
from endstop.workflows.view import EventPage
from endstop.workflows.wire import pack

VERDICT_TIMEOUT = 10.0

_signalled_at: SizedCache[float] = SizedCache(10_000)


def signalled_at(id: str) -> float:
    """When this process last sent the run a signal, by the monotonic clock. Only the latest runs are remembered."""
    return _signalled_at.get(id) or -math.inf


def checked_signal(kind: type[signals.Sendable], **fields: Any) -> signals.Sendable:
    """A signal with a fresh token unless it is given one, or a `ControlError` if a run would find it malformed."""
    if isinstance(fields.get("id"), Pending):
        raise ControlError("Pass the pending item's `.id`, and not the item.")
    try:
        data = from_json(to_json({"token": uuid.uuid4().hex} | fields))
    except ValueError as error:
        raise ControlError(f"This can't be sent as JSON: {error}") from None
    signal = admission.read_signal(latest(), signals.Received(kind.name, data))
    if isinstance(signal, signals.Malformed):
        raise ControlError(signal.reason)
    assert isinstance(signal, kind)
    return signal


async def send_signal(reader: Reader, id: str, signal: signals.Sendable) -> None:
    at = await reader.describe(id)  # Another kind of workflow must not get our signals.
    handle = insistent(reader.client).get_workflow_handle(id)
    # A signal with no fields is sent with no payload, and so it works even if the worker lacks this client's codec.
    payloads = [pack(signal)] if signal.model_dump(exclude_defaults=True) else []
    if payloads:  # It must not reach an encrypted run as plain text.
        await reader.check_codec(at)
    try:
        with translated(id):
            await handle.signal(signal.name, args=payloads)
    except ServerError as error:
        if "limit for signal events" not in str(error):
            raise
        if not isinstance(signal, signals.Cancel) or signal.turn:
            raise ControlError(f"Run {id!r} has had all the signals that Temporal allows. Try later.") from None
        with translated(id):
            await handle.cancel()
    except RunNotFoundError:
        raise ControlError(f"Run {id!r} has ended. Start a follow-up with after={id!r}.") from None
    finally:
        _signalled_at.put(id, time.monotonic(), size=1)


async def find_verdict(reader: Reader, id: str, signal: signals.Sendable, cursor: int) -> bool:
    """Return True once an event after `cursor` accepts the signal, or False if none has come in time."""
    give_up_at = time.monotonic() + VERDICT_TIMEOUT
    while True:
        at = await reader.describe(id)
        page = await reader.read(at, EventPage, "events", cursor, include_pending_signals=True)
        if page.earlier:
            page, cursor = await reader.events(id, cursor, at)
        elif page.more:
            cursor = page.events[-1].cursor
        for event in page.events:
            if isinstance(event, SignalRefused) and event.token == signal.token:
                if event.is_repeat:
                    return True
                raise ControlError(event.reason)
            if isinstance(event, Steered | Decided | Delivered) and event.token == signal.token:
                return True
        if not page.more and not at.is_open:
            raise ControlError(f"Run {id!r} ended before it could take this.")
        if not page.more and time.monotonic() > give_up_at:
            return False
        if not page.more:
            await await_change(reader, at, at_most=give_up_at - time.monotonic())
