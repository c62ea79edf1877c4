"""Following a run: its journal by query, and its live text from heartbeats. Neither adds to its history."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime

from temporalio.common import RawValue
from temporalio.converter import ActivitySerializationContext

from endstop.exceptions import ServerError
from endstop.records import events as on
from endstop.runs.reader import OUTAGE, Execution, Reader, is_passing
from endstop.workflows.wire import WORKFLOW, Beat, unpack

BUSY_POLL = 0.2
# With nothing in flight the run awaits a person or a timer, perhaps for days.
IDLE_POLL = 1.0


async def follow(reader: Reader, run_id: str, after: int, *, live: bool) -> AsyncIterator[on.Event]:
    text, seen, outage = LiveText(), None, 0
    while True:
        try:
            at = await reader.describe(run_id)
            more = at.version != seen
            while more:
                page, after = await reader.events(run_id, after, at)
                for event in page.events:
                    for each in (*text.close(event), event):
                        yield each
                more = page.more
        except ServerError as error:
            if not live or not is_passing(error) or (outage := outage + 1) > OUTAGE // 10:
                raise
            await asyncio.sleep(IDLE_POLL)
            continue
        if not live or not at.is_open:
            return
        for beat in await _beats(reader, at):
            if delta := text.advance(beat, after):
                yield delta
        quiet = seen == at.version and not at.description.raw_description.pending_activities
        seen, outage = at.version, 0
        await asyncio.sleep(_until_next_poll(run_id, IDLE_POLL if quiet else BUSY_POLL))


def _until_next_poll(run_id: str, period: float) -> float:
    """A run's watchers all wake together, so that they share their reads. Those of other runs wake at other times."""
    phase = hash(run_id) % 1000 / 1000
    return period - (time.monotonic() + phase) % period


class LiveText:
    """Turns the overlapping tails that heartbeats carry into text that a watcher sees exactly once."""

    def __init__(self) -> None:
        self._shown: dict[tuple[int | str | None, int], int] = {}
        self._step = self._closed_step = 0
        self._closed_calls: set[str] = set()

    def advance(self, beat: Beat, cursor: int) -> on.TextDelta | None:
        # A heartbeat is read before the journal, so its call may have ended since.
        if beat.call_id in self._closed_calls or (beat.step is not None and beat.step <= self._closed_step):
            return None
        key = (beat.call_id or beat.step, beat.attempt)
        offset = max(self._shown.get(key, 0), beat.offset)
        if not (new := beat.text[offset - beat.offset :]):
            return None
        self._shown[key] = offset + len(new)
        step, now = beat.step or self._step, datetime.now(UTC)
        return on.TextDelta(cursor=cursor, step=step, time=now, text=new, offset=offset, call_id=beat.call_id)

    def close(self, event: on.Event) -> Iterator[on.Event]:
        """What completes or voids the text that was shown, before the event that ends its call."""
        self._step = event.step
        if isinstance(event, on.ModelStarted):
            self._closed_step, self._closed_calls = event.step - 1, set()
        if isinstance(event, on.ToolEnded):
            self._closed_calls.add(event.result.call_id)
            self._shown = {key: n for key, n in self._shown.items() if key[0] != event.result.call_id}
        if not isinstance(event, on.ModelReplied | on.ModelFailed):
            return
        self._closed_step = event.step
        if not (shown := self._shown.pop((event.step, 1), 0)):
            return
        cursor, step, time = event.cursor - 1, event.step, event.time
        if isinstance(event, on.ModelReplied) and (rest := event.turn.text[shown:]):
            yield on.TextDelta(cursor=cursor, step=step, time=time, text=rest, offset=shown)
        elif isinstance(event, on.ModelFailed):
            yield on.TextReset(cursor=cursor, step=step, time=time)


async def _beats(reader: Reader, at: Execution) -> list[Beat]:
    beats = []
    for pending in at.description.raw_description.pending_activities:
        if payloads := pending.heartbeat_details.payloads:
            context = ActivitySerializationContext(
                namespace=reader.client.namespace,
                workflow_id=at.run_id,
                workflow_type=WORKFLOW,
                activity_type=pending.activity_type.name,
                activity_id=pending.activity_id,
                activity_task_queue=pending.activity_options.task_queue.name or at.description.task_queue,
                is_local=False,
            )
            [raw] = await reader.client.data_converter.with_context(context).decode(payloads, [RawValue])
            beats.append(unpack(Beat, raw))
    return beats
