"""A decision that is safe to send again, for a caller that may never get the first answer."""

from typing import Any

from endstop.records import signals
from endstop.records.data import digest
from endstop.records.events import Decided
from endstop.runs.handles import deciding
from endstop.runs.handles.handle import RunHandle, reader_of_run
from endstop.runs.handles.signalling import checked_signal
from endstop.runs.reading.reader import Reader
from endstop.workflows.view import EventPage

# A repeat that comes more than so many events late is refused as any other late decision is.
LOOK_BACK = 2_000


class Decision:
    """With no `request_id`, each one is new. With one, the run's `decided` event has a token that follows from it."""

    def __init__(
        self, run: RunHandle[Any], kind: type[signals.Decision], request_id: str | None, by: str, **fields: Any
    ) -> None:
        self._run, self._kind, self._by, self._fields = run, kind, by, fields
        if request_id is not None:
            self._fields = fields | {"token": f"decision-{digest([request_id, kind.name, by, fields])}"}

    async def earlier_verdict(self) -> bool | None:
        """What `send` would now return for the first time that this was sent, or None if the run hasn't taken it."""
        if "token" not in self._fields:
            return None
        signal = checked_signal(self._kind, by=self._by, **self._fields)
        assert isinstance(signal, signals.Decision)
        if item := next((each for each in await self._run.pending() if each.id == signal.id), None):
            return False if item.decision == signal.event.given else None
        reader = reader_of_run(self._run)
        place = await deciding.topmost(reader, self._run.id, signal.id)
        return await _has_decided(reader, place.run_id, signal.token) or None

    async def send(self) -> bool:
        """Returns and raises as `RunHandle.approve` does."""
        return await self._run._decide(self._kind, self._by, **self._fields)  # noqa: SLF001


async def _has_decided(reader: Reader, run_id: str, token: str) -> bool:
    at = await reader.describe(run_id)
    cursor, page = max(0, (await reader.status(at)).cursor - LOOK_BACK), EventPage(more=True)
    while page.more:
        page = await reader.read(at, EventPage, "events", cursor, include_pending_signals=True)
        if page.earlier:
            page, cursor = await reader.events(run_id, cursor, at)
        elif page.events:
            cursor = page.events[-1].cursor
        if any(isinstance(event, Decided) and event.token == token for event in page.events):
            return True
    return False
