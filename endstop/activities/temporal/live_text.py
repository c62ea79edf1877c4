"""The sending side of a step's live text. While nobody watches, it sends nothing.

Text reaches a watcher in one of three ways. A watcher in this process reads it directly, through `live/board.py`. With
Valkey, it is published there. Otherwise the watcher tells the run that it is watching, and for as long as that holds
the step sends extra heartbeats, whose details the watcher polls.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from endstop.activities.output import Output
from endstop.live import board
from endstop.live.valkey import Channel, Publisher
from endstop.records import steps as do
from endstop.records.beat import TAIL, Beat

HEARTBEAT_EVERY = 0.4
# While Valkey has no listeners, it is asked this often whether one has joined. While it has some, they are sent the
# whole end of the text this often, for the sake of any that have just joined.
LOOK_EVERY = 0.4
# Text that comes faster than this is sent together.
SEND_PAUSE = 0.01
# The longest that a tool's outcome waits for Valkey to take its last text.
LAST_TEXT_TIMEOUT = 0.25


class LiveTextSender:
    def __init__(self, execution: str, step: do.CallModel | do.CallTool, output: Output) -> None:
        self._execution, self._step, self._output = execution, step, output
        self._loop, self._wakeup = asyncio.get_running_loop(), asyncio.Event()
        self._has_valkey_listener = False
        self._valkey: tuple[Publisher, Channel] | None = None
        # How many characters have been sent through Valkey: of the text under "", and of an answer under its terminal.
        self._sent_to: dict[str, int] = {}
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
            return Beat(step=step, offset=offset, text=text, answer=answer, turn=turn, is_draft=output.text_is_draft)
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
        self._valkey = valkey
        self._output.on_write, self._output.is_watched = partial(self._written, valkey is not None), self._is_watched
        if self._output.live_length:
            self._output.on_write()
        with board.SOURCES.holding(self._execution, self.beat), board.SENDERS.holding(self._step.run.uid, self._wake):
            async with asyncio.TaskGroup() as group:
                if ask and not self._is_watched_elsewhere:
                    group.create_task(self._ask_once(ask))
                await self._send(heartbeat, valkey)

    async def finish(self) -> None:
        """Send a tool's last text ahead of its outcome. A model needs no such thing: its turn has the whole text."""
        if not isinstance(self._step, do.CallTool) or not self._output.live_length:
            return
        for tell in board.WATCHERS.of(self._execution):
            tell(self.beat())
        if self._valkey and self._has_valkey_listener:
            with suppress(TimeoutError):
                async with asyncio.timeout(LAST_TEXT_TIMEOUT):
                    await self._valkey[0].send(self._valkey[1], self.beat, is_heard=True)

    def _wants_heartbeats(self) -> bool:
        return self._is_watched_elsewhere or board.is_leased(self._step.run.uid)

    def _is_watched(self) -> bool:
        return self._has_valkey_listener or self._wants_heartbeats() or bool(board.WATCHERS.of(self._execution))

    def _written(self, has_valkey: bool) -> None:
        for tell in board.WATCHERS.of(self._execution):
            tell(None)
        if has_valkey or self._wants_heartbeats():
            self._wake()

    def _wake(self) -> None:
        if not self._wakeup.is_set():
            with suppress(RuntimeError):  # A tool's thread may outlive the worker's loop.
                self._loop.call_soon_threadsafe(self._wakeup.set)

    async def _ask_once(self, ask: Callable[[], Awaitable[bool]]) -> None:
        while not self._output.live_length:
            await asyncio.sleep(LOOK_EVERY)
        await asyncio.sleep(LOOK_EVERY)
        self._is_watched_elsewhere = await ask()
        self._wake()

    async def _send(self, heartbeat: Callable[[], object], valkey: tuple[Publisher, Channel] | None) -> None:
        beaten_to, next_beat_at, next_tail_at = 0, 0.0, 0.0
        while True:
            # A watcher may join through Valkey at any time, also while a tool says nothing new.
            if not (valkey and self._output.live_length):
                await self._wakeup.wait()
            with suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY if self._has_valkey_listener else 0):
                    await self._wakeup.wait()
            self._wakeup.clear()
            now, length = time.monotonic(), self._output.live_length
            if valkey and length:
                if is_whole := now >= next_tail_at or not self._has_valkey_listener:
                    next_tail_at = now + LOOK_EVERY
                self._has_valkey_listener = await valkey[0].send(
                    valkey[1], partial(self._next_for_valkey, is_whole), is_heard=self._has_valkey_listener
                )
            if self._wants_heartbeats() and length > beaten_to:
                if now >= next_beat_at:
                    beaten_to, next_beat_at = length, now + board.between_beats(HEARTBEAT_EVERY)
                    heartbeat()
                else:
                    self._wakeup.set()
            await asyncio.sleep(SEND_PAUSE if self._has_valkey_listener else LOOK_EVERY)

    def _next_for_valkey(self, is_whole: bool) -> Beat:
        return self._unsent(self.beat(), is_whole)

    def _unsent(self, beat: Beat, is_whole: bool) -> Beat:
        start = 0 if is_whole else max(self._sent_to.get(beat.terminal, 0) - beat.offset, 0)
        self._sent_to[beat.terminal] = beat.offset + len(beat.text)
        answer = beat.answer and self._unsent(beat.answer, is_whole)
        return beat.model_copy(update={"offset": beat.offset + start, "text": beat.text[start:], "answer": answer})
