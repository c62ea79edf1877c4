"""Following a run: its journal, which is read by queries, and its live text. Neither adds to the run's history.

Live text comes in beats. A beat has the latest part of what one call has written so far, and that part's offset. Beats
and journal events arrive by different routes, so either may be ahead of the other.
"""

import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from endstop.live import board
from endstop.records import events as on
from endstop.records.beat import TAIL, Beat
from endstop.runs.reading import heartbeats
from endstop.runs.reading.listening import Listener
from endstop.runs.reading.patience import PASSING, THROTTLED, patiently
from endstop.runs.reading.reader import Reader

BUSY_POLL = 0.2
# With nothing in flight the run awaits a person or a timer, perhaps for days.
IDLE_POLL = 1.0


async def follow(reader: Reader, run_id: str, after: int, *, live: bool, turn: str = "") -> AsyncGenerator[on.Event]:
    text, seen, outlast = LiveText(turn), None, PASSING if live else THROTTLED
    with closing(Listener(reader)) as listener:
        while True:
            at = await patiently(partial(reader.describe, run_id), outlast)
            if live and at.is_open:
                listener.attend(at)
            more = at.version != seen
            while more:
                page, after = await patiently(partial(reader.events, run_id, after, at), outlast)
                for event in page.events:
                    if isinstance(event, on.ToolEnded):
                        for delta in text.take(listener.beats_of(event.result.call_id), event.cursor - 1):
                            yield delta
                    for each in (*text.before_event(event), event):
                        yield each
                more = page.more
            if not live or not at.is_open:
                return
            quiet = seen == at.version and not at.description.raw_description.pending_activities
            listener.compare(recorded := await heartbeats.beats(reader, at))
            seen, beats = at.version, [*recorded, *listener.beats()]
            period = board.between_polls(IDLE_POLL if quiet else BUSY_POLL)
            poll_at = time.monotonic() + _until_next_poll(run_id, period)
            while not text.is_ahead(beats):
                for delta in text.take(beats, after):
                    yield delta
                if not await listener.has_news(poll_at):
                    break
                beats = listener.beats()
            else:  # The journal must first say that this call has started.
                listener.keep(beats)


def _until_next_poll(run_id: str, period: float) -> float:
    """A run's watchers all wake together, so that they share their reads. Those of other runs wake at other times."""
    phase = hash(run_id) % 1000 / 1000
    return period - (time.monotonic() + phase) % period


class LiveText:
    """Turns the overlapping tails that beats carry into text that a watcher sees exactly once."""

    def __init__(self, turn: str = "") -> None:
        # In a conversation, the turn that the journal has reached. Each counts its steps anew.
        self._turn = turn
        self._shown: dict[tuple[int | str | None, int], int] = {}
        # The answer that has been shown of each model call.
        self._answers: dict[int, str] = {}
        self._answer_is_draft = False
        self._step = self._closed_step = 0
        self._closed_calls: set[str] = set()
        self._started_calls: set[str] = set()
        self._ahead: set[tuple[int | str | None, int]] = set()
        self._has_seen_a_round = False

    def is_ahead(self, beats: Iterable[Beat]) -> bool:
        """Whether there is text of a call whose start the journal hasn't shown yet. It is true once for each call."""
        ahead = {(beat.call_id or beat.step, beat.attempt) for beat in beats if not self._has_started(beat)}
        is_new, self._ahead = bool(ahead - self._ahead), self._ahead | ahead
        return is_new

    def take(self, beats: Iterable[Beat], cursor: int) -> list[on.TextDelta | on.AnswerDelta]:
        started = [beat for beat in beats if self._has_started(beat)]
        return [
            delta
            for beat in started
            for delta in (self._advance(beat, cursor), beat.answer and self._advance_answer(beat.answer, cursor))
            if delta
        ]

    def _has_started(self, beat: Beat) -> bool:
        """Whether the journal has shown that this beat's call began, so that its text may be shown too.

        A watcher that joined midway may never see that event. It goes by a beat that it had already heard before it
        last read the journal.
        """
        if self._turn and beat.turn != self._turn:
            return False
        if not self._has_seen_a_round:
            return (beat.call_id or beat.step, beat.attempt) in self._ahead
        return beat.call_id in self._started_calls if beat.call_id else (beat.step or 0) <= self._step

    def _advance(self, beat: Beat, cursor: int) -> on.TextDelta | None:
        # A beat may be older than the journal, so its call may have ended since.
        if beat.call_id in self._closed_calls or (beat.step is not None and beat.step <= self._closed_step):
            return None
        key = (beat.call_id or beat.step, beat.attempt)
        if beat.offset > self._shown.get(key, 0) and len(beat.text) < TAIL:  # A whole tail will fill the gap.
            return None
        offset = max(self._shown.get(key, 0), beat.offset)
        if not (new := beat.text[offset - beat.offset :]):
            return None
        self._shown[key] = offset + len(new)
        step, now = beat.step or self._step, datetime.now(UTC)
        return on.TextDelta(
            cursor=cursor, step=step, time=now, text=new, offset=offset, call_id=beat.call_id, is_draft=beat.is_draft
        )

    def _advance_answer(self, beat: Beat, cursor: int) -> on.AnswerDelta | None:
        """Return the new part of a typed answer.

        JSON is no use without its beginning, so a watcher that missed the beginning gets the whole answer at the end.
        """
        if (step := beat.step or 0) <= self._closed_step:
            return None
        offset = len(self._answers.setdefault(step, ""))
        if beat.offset > offset or not (new := beat.text[offset - beat.offset :]):
            return None
        self._answers[step] += new
        self._answer_is_draft, now = beat.is_draft, datetime.now(UTC)
        return on.AnswerDelta(
            cursor=cursor, step=step, time=now, text=new, offset=offset, terminal=beat.terminal, is_draft=beat.is_draft
        )

    def before_event(self, event: on.Event) -> Iterator[on.Event]:
        """Take in a journal event. If it ends a model call, yield what completes or voids that call's live text."""
        self._step = event.step
        if isinstance(event, on.TurnStarted):
            self._turn, self._closed_step = event.id, 0
        self._has_seen_a_round |= isinstance(event, on.RunStarted | on.ModelStarted)
        if isinstance(event, on.ModelStarted):
            self._closed_step = event.step - 1
            self._closed_calls, self._started_calls, self._ahead = set(), set(), set()
        if isinstance(event, on.ToolStarted):
            self._started_calls.add(event.call.id)
        if isinstance(event, on.ToolEnded):
            self._closed_calls.add(event.result.call_id)
            self._shown = {key: n for key, n in self._shown.items() if key[0] != event.result.call_id}
        if not isinstance(event, on.ModelReplied | on.ModelFailed):
            return
        self._closed_step = event.step
        shown, answer = self._shown.pop((event.step, 1), 0), self._answers.pop(event.step, None)
        cursor, step, time = event.cursor - 1, event.step, event.time
        if isinstance(event, on.ModelFailed):
            if shown or answer:
                yield on.TextReset(cursor=cursor, step=step, time=time)
            return
        if shown and (rest := event.turn.text[shown:]):
            yield on.TextDelta(cursor=cursor, step=step, time=time, text=rest, offset=shown, is_draft=event.is_draft)
        if answer is not None and event.turn.calls and (whole := event.turn.calls[0].arguments) != answer:
            offset, terminal = len(answer) if whole.startswith(answer) else 0, event.turn.calls[0].name
            # The reply may have turned out to begin with a tool's call, whose arguments are no answer.
            rest, is_draft = whole[offset:], self._answer_is_draft or event.kind != "answer"
            yield on.AnswerDelta(
                cursor=cursor, step=step, time=time, text=rest, offset=offset, terminal=terminal, is_draft=is_draft
            )
