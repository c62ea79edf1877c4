"""Reading the terminal without blocking the event loop."""

import asyncio
import os
import sys
import threading
from contextlib import suppress


class Keyboard:
    """Lines from the terminal. A wait for one can be cancelled, which a call to `input` can't.

    `ended` is set by Ctrl-D, or by the line `last_line` if one is given.
    """

    def __init__(self, last_line: str | None = None) -> None:
        self.ended, self._last_line = asyncio.Event(), last_line
        self.is_open = bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())
        self._lines: asyncio.Queue[bytes] = asyncio.Queue()
        self._reader: threading.Thread | None = None

    def discard(self) -> None:
        """Drop what was typed ahead, which must not approve a call that nobody has seen."""
        if sys.platform != "win32":
            import termios

            with suppress(termios.error):
                termios.tcflush(sys.stdin, termios.TCIFLUSH)
        self._lines = asyncio.Queue()

    def listen(self) -> None:
        if not self._reader:
            loop = asyncio.get_running_loop()
            self._reader = threading.Thread(target=self._read, args=(loop,), name="keyboard", daemon=True)
            self._reader.start()

    async def line(self) -> str:
        self.listen()
        if (not self.is_open and self._lines.empty()) or not (line := await self._lines.get()):
            raise EOFError
        return line.decode(errors="replace").strip()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(OSError):
                while line := os.read(sys.stdin.fileno(), 65_536):
                    loop.call_soon_threadsafe(self._arrived, line)
            loop.call_soon_threadsafe(self._arrived, b"")

    def _arrived(self, line: bytes) -> None:
        if not line or line.decode(errors="replace").strip() == self._last_line:
            self.is_open, line = False, b""
            self.ended.set()
        self._lines.put_nowait(line)
