"""A run as it happens: live on a terminal, and as plain lines anywhere else."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from rich.console import Console
from rich.live import Live

from endstop.cli.display.lines import Line, Narrator, indented, plural, print_lines
from endstop.cli.display.output import text
from endstop.cli.display.progress import Progress
from endstop.records.events import Event
from endstop.records.result import RunStatus

FRAME = 0.1
# The lines that may wait for one frame. There are more only while a long run is being caught up with.
BACKLOG = 400


class EventPrinter:
    """Prints each event that it is called with as plain lines. With `starts`, a call gets one as it begins too."""

    def __init__(self, run_id: str, console: Console, *, starts: bool = False) -> None:
        self._console, self._narrator = console, Narrator(run_id, starts=starts)

    def __call__(self, event: Event) -> None:
        print_lines(self._console, self._narrator.lines(event))


class LiveDisplay:
    """What has ended scrolls up as lines. What is in flight is redrawn below them, if this is a terminal."""

    def __init__(
        self, console: Console, run_id: str, status: RunStatus | None = None, narrator: Narrator | None = None
    ) -> None:
        self.console, self.progress, self._run_id = console, Progress(status), run_id
        self._is_live = console.is_interactive
        self._narrator = narrator or Narrator(run_id, starts=not self._is_live)
        self._lines: deque[Line] = deque(maxlen=BACKLOG)
        self._taken, self._is_held = 0, False
        self._live: Live | None = None

    async def __aenter__(self) -> Self:
        self._show()
        self._drawing = asyncio.create_task(self._draw())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._drawing.cancel()
        self._hide()

    def take(self, event: Event) -> None:
        self.progress.take(event)
        self.add(*self._narrator.lines(event))

    def add(self, *lines: Line) -> None:
        self._lines += lines
        self._taken += len(lines)
        if not self._is_live and not self._is_held:
            self._flush()

    def notice(self, words: str) -> None:
        self.add(indented(text(words, "yellow")))

    @contextmanager
    def held(self) -> Iterator[None]:
        """Leave the terminal to a prompt. Lines wait until it is over."""
        self._hide()
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False
            self._show()

    def _show(self) -> None:
        if self._is_live:  # A new one, since one that was stopped would draw over the prompt.
            self._live = Live(console=self.console, auto_refresh=False, transient=True)
            self._live.start()

    def _hide(self) -> None:
        if live := self._live:
            self._live = None
            live.stop()
        self._flush()

    def _flush(self) -> None:
        lines, lost = list(self._lines), self._taken - len(self._lines)
        self._lines.clear()
        self._taken = 0
        if lost:
            gap = f"… {plural(lost, 'line')} left out. `endstop show {self._run_id}` has them all."
            lines.insert(0, indented(text(gap, "dim")))
        print_lines(self.console, lines)

    async def _draw(self) -> None:
        while self._is_live:
            if self._live:
                self._live.update(self.progress.picture(self.console))
                self._flush()
                self._live.refresh()
            await asyncio.sleep(FRAME)
