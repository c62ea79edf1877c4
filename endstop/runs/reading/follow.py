"""Following a run: its journal and its live text. Neither adds to the run's history.

Live text comes in beats. A beat has the latest part of what one call has written so far, and that part's offset. Beats
and journal events arrive by different routes, so either may be ahead of the other.
"""

import time
from collections import deque
from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

from endstop.records import events as on
from endstop.records.beat import TAIL, Beat
from endstop.runs.reading.follower import JournalWatch, what_follows
from endstop.runs.reading.patience import PASSING, THROTTLED, patiently
from endstop.runs.reading.reader import Reader

# This bounds the memory of a watcher that has stopped reading. Dropping old beats loses little, since the whole tail of
# the text is sent again every moment.
MOST_UNREAD = 1_000
# The seconds for which a beat waits for the journal to show that its call began. It may be of one that is long over.
LONGEST_HOLD = 10.0
# By so many of its last characters, the reasoning that was shown is recognised in the turn that ends its call.
RECOGNISED_BY = 40


async def follow(reader: Reader, run_id: str, after: int, *, live: bool, turn: str = "") -> AsyncGenerator[on.Event]:
    outlast, weave = PASSING if live else THROTTLED, _Weave(LiveText(turn))
    at = await patiently(partial(reader.describe, run_id), outlast)
    while live and at.is_open:
        await patiently(partial(reader.check_codec, at), outlast)
        with closing(JournalWatch(reader, at, after, weave.heard.append)) as watch:
            while True:
                while (events := await watch.read()) is not None:
                    for event in weave.with_text(events):
                        yield event
                if watch.has_ended:
                    break
                if (deltas := weave.new_text(watch.cursor)) is None:
                    await watch.catch_up()
                    continue
                for delta in deltas:
                    yield delta
                await watch.wait()
        if watch.has_read_all:
            return
        after, at = watch.cursor, await what_follows(reader, at)
    more = True
    while more:
        page, after = await patiently(partial(reader.events, run_id, after, at), outlast)
        for event in weave.with_text(page.events):
            yield event
        more = page.more


class _Weave:
    """Puts one watcher's beats among its events, so that a call's text comes after its start and before its end."""

    def __init__(self, text: "LiveText") -> None:
        self._text = text
        self.heard: deque[Beat] = deque(maxlen=MOST_UNREAD)
        # Beats of calls whose start the journal hasn't shown, with the times at which they are given up.
        self._early: deque[tuple[float, Beat]] = deque(maxlen=MOST_UNREAD)
        self._has_new_events = False

    def with_text(self, events: Iterable[on.Event]) -> Iterator[on.Event]:
        for event in events:
            self._has_new_events = True
            if isinstance(event, on.ToolEnded):
                own = [beat for beat in self._unread() if beat.call_id == event.result.call_id]
                yield from self._text.take(own, event.cursor - 1)
            if isinstance(event, on.ModelReplied):  # Its turn has all the text, but may keep none of the reasoning.
                own = [beat for beat in self._unread() if beat.reasoning and beat.step == event.step]
                yield from self._text.take(own, event.cursor - 1)
            yield from (*self._text.before_event(event), event)

    def _unread(self) -> list[Beat]:
        return [*(beat for _, beat in self._early), *self.heard]

    def new_text(self, cursor: int) -> list[on.Delta] | None:
        """None if the journal has to be brought up to date first."""
        if not self._text.has_seen_a_round and self._text.is_ahead(self.heard):
            return None
        now = time.monotonic()
        beats = [(now + LONGEST_HOLD, beat) for beat in self.heard]
        self.heard.clear()
        if self._has_new_events:
            beats[:0], self._has_new_events = [each for each in self._early if each[0] > now], False
            self._early.clear()
        self._early.extend(each for each in beats if not self._text.has_started(each[1]))
        return self._text.take((beat for _, beat in beats), cursor)


class LiveText:
    """Turns the overlapping tails that beats carry into text that a watcher sees exactly once."""

    def __init__(self, turn: str = "") -> None:
        # In a conversation, the turn that the journal has reached. Each counts its steps anew.
        self._turn = turn
        self._shown: dict[tuple[int | str | None, int], int] = {}
        # The answer that has been shown of each model call.
        self._answers: dict[int, str] = {}
        self._answer_is_draft = False
        # How far each model call's reasoning has been shown, and its last characters.
        self._reasoned: dict[int, tuple[int, str]] = {}
        self._step = self._closed_step = 0
        self._closed_calls: set[str] = set()
        self._started_calls: set[str] = set()
        self._ahead: set[tuple[int | str | None, int]] = set()
        self.has_seen_a_round = False

    def is_ahead(self, beats: Iterable[Beat]) -> bool:
        """Whether there is text of a call whose start the journal hasn't shown yet. It is true once for each call."""
        ahead = {(beat.call_id or beat.step, beat.attempt) for beat in beats if not self.has_started(beat)}
        is_new, self._ahead = bool(ahead - self._ahead), self._ahead | ahead
        return is_new

    def take(self, beats: Iterable[Beat], cursor: int) -> list[on.Delta]:
        started = [beat for beat in beats if self.has_started(beat)]
        return [
            delta
            for beat in started
            for delta in (
                beat.reasoning and self._advance_reasoning(beat.reasoning, cursor),
                self._advance(beat, cursor),
                beat.answer and self._advance_answer(beat.answer, cursor),
            )
            if delta
        ]

    def has_started(self, beat: Beat) -> bool:
        """Whether the journal has shown that this beat's call began, so that its text may be shown too.

        A watcher that joined midway may never see that event. It goes by a beat that it had already heard before it
        last read the journal.
        """
        if self._turn and beat.turn != self._turn:
            return False
        if not self.has_seen_a_round:
            return (beat.call_id or beat.step, beat.attempt) in self._ahead
        return beat.call_id in self._started_calls if beat.call_id else (beat.step or 0) <= self._step

    def _advance(self, beat: Beat, cursor: int) -> on.TextDelta | None:
        # A beat may be older than the journal, so its call may have ended since.
        if beat.call_id in self._closed_calls or (beat.step is not None and beat.step <= self._closed_step):
            return None
        key = (beat.call_id or beat.step, beat.attempt)
        offset, new = _unshown(beat, self._shown.get(key, 0))
        if not new:
            return None
        self._shown[key] = offset + len(new)
        step, now = beat.step or self._step, datetime.now(UTC)
        return on.TextDelta(
            cursor=cursor, step=step, time=now, text=new, offset=offset, call_id=beat.call_id, is_draft=beat.is_draft
        )

    def _advance_reasoning(self, beat: Beat, cursor: int) -> on.ReasoningDelta | None:
        if (step := beat.step or 0) <= self._closed_step:
            return None
        shown, last = self._reasoned.get(step, (0, ""))
        offset, new = _unshown(beat, shown)
        if not new:
            return None
        self._reasoned[step] = offset + len(new), (last + new)[-RECOGNISED_BY:]
        return on.ReasoningDelta(cursor=cursor, step=step, time=datetime.now(UTC), text=new, offset=offset)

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
        self.has_seen_a_round |= isinstance(event, on.RunStarted | on.ModelStarted)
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
        reasoned, last = self._reasoned.pop(event.step, (0, ""))
        cursor, step, time = event.cursor - 1, event.step, event.time
        if isinstance(event, on.ModelFailed):
            if shown or answer or reasoned:
                yield on.TextReset(cursor=cursor, step=step, time=time)
            return
        # What a turn keeps may differ from what was streamed, as a summary does from the reasoning itself.
        if reasoned and (kept := event.turn.reasoning)[reasoned:] and kept[:reasoned].endswith(last):
            yield on.ReasoningDelta(cursor=cursor, step=step, time=time, text=kept[reasoned:], offset=reasoned)
        if shown and (rest := event.turn.text[shown:]):
            yield on.TextDelta(cursor=cursor, step=step, time=time, text=rest, offset=shown, is_draft=event.is_draft)
        if answer is not None and event.turn.calls and (whole := event.turn.calls[0].arguments) != answer:
            offset, terminal = len(answer) if whole.startswith(answer) else 0, event.turn.calls[0].name
            # The reply may have turned out to begin with a tool's call, whose arguments are no answer.
            rest, is_draft = whole[offset:], self._answer_is_draft or event.kind != "answer"
            yield on.AnswerDelta(
                cursor=cursor, step=step, time=time, text=rest, offset=offset, terminal=terminal, is_draft=is_draft
            )


def _unshown(beat: Beat, shown: int) -> tuple[int, str]:
    """The offset and text of what a beat has beyond the first `shown` characters."""
    if beat.offset > shown and len(beat.text) < TAIL:  # A whole tail will fill the gap.
        return shown, ""
    offset = max(shown, beat.offset)
    return offset, beat.text[offset - beat.offset :]
