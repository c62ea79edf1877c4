"""The sending side of a step's live text. While nobody watches, it sends nothing.

Text is pushed to the watchers in this process and to those that listen through Valkey. A watcher that is reached by
neither tells the run that it is watching, and for as long as that holds the step sends extra heartbeats, whose details
the watcher polls.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress

from endstop.activities.output import Output
from endstop.live import board
from endstop.live.valkey import Channel, Publisher
from endstop.records import steps as do
from endstop.records.beat import TAIL, Beat

HEARTBEAT_EVERY = 0.4
# Listeners are sent the whole end of the text this often, for the sake of any that have just joined.
WHOLE_EVERY = 0.4
# Text that comes faster than this is sent together. The pause grows with the number of watched steps, so that a
# process pushes only so many times a second.
SEND_PAUSE = 0.01
MOST_PUSHES_A_SECOND = 1_500
LONGEST_PAUSE = 0.25
# The longest that a tool's outcome waits for Valkey to take its last text.
LAST_TEXT_TIMEOUT = 0.25

_pushing: set["LiveTextSender"] = set()


class LiveTextSender:
    def __init__(self, execution: str, step: do.CallModel | do.CallTool, output: Output) -> None:
        self._execution, self._step, self._output = execution, step, output
        self._loop, self._wakeup = asyncio.get_running_loop(), asyncio.Event()
        self._valkey: tuple[Publisher, Channel] | None = None
        self._has_tried_valkey = False
        # How many characters have been pushed: in all, and of each kind of text. Each terminal's answer is apart.
        self._pushed = 0
        self._sent_to: dict[tuple[str, str], int] = {}
        self._owes_whole = True
        self._next_whole: asyncio.TimerHandle | None = None
        # A watcher makes itself known in the workflow's process. A step in any other is told so when it is sent.
        self._is_watched_elsewhere = step.watched

    def beat(self, length: int = TAIL) -> Beat:
        offset, text = self._output.tail(length)
        if isinstance(self._step, do.CallModel):
            output, step, turn, answer = self._output, self._step.number, self._step.run.turn, None
            if output.answer:
                begins, json = output.answer.tail(length)
                is_draft = output.answer_is_draft
                answer = Beat(step=step, offset=begins, text=json, terminal=output.terminal, is_draft=is_draft)
            beat = Beat(step=step, offset=offset, text=text, answer=answer, turn=turn, is_draft=output.text_is_draft)
            if not output.reasoning:
                return beat
            begins, thought = output.reasoning.tail(length)
            return beat.model_copy(update={"reasoning": Beat(step=step, offset=begins, text=thought)})
        return Beat(
            call_id=self._step.call.id, attempt=self._step.attempt, offset=offset, text=text, turn=self._step.run.turn
        )

    async def run(
        self,
        heartbeat: Callable[[], object],
        valkey: tuple[Publisher, Channel] | None,
        ask: Callable[[], Awaitable[bool]] | None,
    ) -> None:
        """Send text until this is cancelled. `ask` finds out from the workflow whether the run is watched."""
        self._valkey, self._has_tried_valkey = valkey, not valkey
        self._output.on_write, self._output.is_watched = self._written, self._is_watched
        if self._output.live_length:
            self._written()
        with ExitStack() as stack:
            stack.callback(self._stop_pushing)
            stack.enter_context(board.SENDERS.holding(self._execution, self._greet))
            if valkey:
                stack.enter_context(valkey[0].looking_for_listeners(valkey[1], self._greet))
            if ask and not self._is_watched_elsewhere:
                stack.callback(asyncio.create_task(self._ask_once(ask)).cancel)
            await self._send(heartbeat)

    async def finish(self) -> None:
        """Push the last text. A tool's must be ahead of its outcome, whereas a model's turn has the whole text."""
        self._push()
        self._stop_pushing()
        if self._valkey and isinstance(self._step, do.CallTool) and self._output.live_length:
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_TEXT_TIMEOUT):
                    await self._valkey[0].flush()

    def _wants_heartbeats(self) -> bool:
        return self._is_watched_elsewhere or board.is_leased(self._step.run.uid)

    def _has_valkey_listener(self) -> bool:
        return bool(self._valkey and self._valkey[0].is_heard(self._valkey[1]))

    def _has_listener(self) -> bool:
        return bool(board.WATCHERS.of(self._execution)) or self._has_valkey_listener()

    def _is_watched(self) -> bool:
        return self._has_listener() or self._wants_heartbeats()

    def _written(self) -> None:
        if not self._wakeup.is_set() and (not self._has_tried_valkey or self._is_watched()):
            self._wake()

    def _greet(self) -> None:
        """There may be a new watcher. Any thread may call it."""
        self._owes_whole = True
        self._wake()

    def _wake(self) -> None:
        if not self._wakeup.is_set():
            with suppress(RuntimeError):  # A tool's thread may outlive the worker's loop.
                self._loop.call_soon_threadsafe(self._wakeup.set)

    async def _ask_once(self, ask: Callable[[], Awaitable[bool]]) -> None:
        while not self._output.live_length:
            await asyncio.sleep(HEARTBEAT_EVERY)
        await asyncio.sleep(HEARTBEAT_EVERY)
        self._is_watched_elsewhere = await ask()
        self._wake()

    async def _send(self, heartbeat: Callable[[], object]) -> None:
        beaten_to, next_beat_at = 0, 0.0
        while True:
            await self._wakeup.wait()
            self._wakeup.clear()
            if not (length := self._output.live_length):
                continue
            self._push()
            now, pause = time.monotonic(), _pause()
            if self._wants_heartbeats() and length > beaten_to:
                if now >= next_beat_at:
                    beaten_to, next_beat_at = length, now + board.between_beats(HEARTBEAT_EVERY)
                    heartbeat()
                else:
                    self._wakeup.set()
                if not self._has_listener():
                    await asyncio.sleep(HEARTBEAT_EVERY)
                    continue
            await asyncio.sleep(pause - now % pause)  # All steps wake together, and so share a request to Valkey.

    def _push(self) -> None:
        length = self._output.live_length
        if not length or (length == self._pushed and not self._owes_whole):
            return
        has_valkey_listener, watchers = self._has_valkey_listener(), board.WATCHERS.of(self._execution)
        if self._valkey and not (has_valkey_listener or self._has_tried_valkey):
            self._valkey[0].send(self._valkey[1], self.beat)
        self._has_tried_valkey = True
        if not (has_valkey_listener or watchers):
            self._stop_pushing()
            return
        _pushing.add(self)
        is_whole, self._owes_whole, self._pushed = self._owes_whole, False, length
        beat = self._unsent(self.beat(), is_whole)
        for tell in watchers:
            tell(beat)
        if self._valkey and has_valkey_listener:
            self._valkey[0].send(self._valkey[1], lambda: beat)
            if is_whole:
                if self._next_whole:
                    self._next_whole.cancel()
                self._next_whole = self._loop.call_later(max(WHOLE_EVERY, 4 * _pause()), self._greet)

    def _stop_pushing(self) -> None:
        _pushing.discard(self)
        if self._next_whole:
            self._next_whole.cancel()

    def _unsent(self, beat: Beat, is_whole: bool, kind: str = "text") -> Beat:
        start = 0 if is_whole else max(self._sent_to.get((kind, beat.terminal), 0) - beat.offset, 0)
        self._sent_to[kind, beat.terminal] = beat.offset + len(beat.text)
        inner = {
            "answer": beat.answer and self._unsent(beat.answer, is_whole, "answer"),
            "reasoning": beat.reasoning and self._unsent(beat.reasoning, is_whole, "reasoning"),
        }
        return beat.model_copy(update={"offset": beat.offset + start, "text": beat.text[start:], **inner})


def _pause() -> float:
    return min(SEND_PAUSE * (1 + len(_pushing) // (MOST_PUSHES_A_SECOND * SEND_PAUSE)), LONGEST_PAUSE)
