"""Asking the person at the terminal for approvals, answers and confirmations."""

import asyncio
import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json
from rich.console import Group
from rich.panel import Panel
from rich.text import Text

from endstop.cli.display.lines import in_full
from endstop.cli.display.live import LiveDisplay
from endstop.cli.display.output import exact, text
from endstop.cli.options import user
from endstop.exceptions import ControlError, ServerError
from endstop.records import events as on
from endstop.records.result import Pending

if TYPE_CHECKING:
    from endstop.runs.handle import RunHandle

NOBODY = "There is no terminal, so nobody could be asked."
NOBODY_FIX = "To decide from elsewhere, use `endstop start` with a worker, then `endstop approve`."


class Keyboard:
    """Lines from the terminal. A wait for one can be cancelled, which a call to `input` can't."""

    def __init__(self) -> None:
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

    async def line(self) -> str:
        if not self._reader:
            loop = asyncio.get_running_loop()
            self._reader = threading.Thread(target=self._read, args=(loop,), name="keyboard", daemon=True)
            self._reader.start()
        if not self.is_open or not (line := await self._lines.get()):
            raise EOFError
        return line.decode(errors="replace").strip()

    def _read(self, loop: asyncio.AbstractEventLoop) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(OSError):
                while line := os.read(sys.stdin.fileno(), 65_536):
                    loop.call_soon_threadsafe(self._arrived, line)
            loop.call_soon_threadsafe(self._arrived, b"")

    def _arrived(self, line: bytes) -> None:
        self.is_open = bool(line)
        self._lines.put_nowait(line)


class Prompter:
    """Asks about one pending item at a time. A prompt closes if its item is settled from elsewhere."""

    def __init__(self, run: "RunHandle[Any]", display: LiveDisplay) -> None:
        self._run, self._display, self._console, self._keyboard = run, display, display.console, Keyboard()
        self._open: dict[str, asyncio.Future[None]] = {}
        self._changed = asyncio.Event()
        self._has_explained = False

    def take(self, event: on.Event) -> None:
        if isinstance(event, on.Asked):
            self._open[event.pending.id] = asyncio.get_running_loop().create_future()
        if isinstance(event, on.Decided) and (settled := self._open.pop(event.id, None)):
            settled.set_result(None)
        if isinstance(event, on.Asked | on.SignalRefused):
            self._changed.set()

    async def attend(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            try:
                # A resumed run replays old events, so only the run can say what is pending now.
                for item in await self._run.pending():
                    if item.id in self._open:
                        await self._settle(item)
            except ServerError:  # Following the events gives up if the outage lasts.
                await asyncio.sleep(1)
                self._changed.set()

    async def _settle(self, item: Pending) -> None:
        if not self._keyboard.is_open:
            await self._deny_unasked(item)
            return
        with self._display.held():
            dialogue = asyncio.create_task(self._ask(item))
            try:
                await asyncio.wait([dialogue, self._open[item.id]], return_when=asyncio.FIRST_COMPLETED)
            finally:
                dialogue.cancel()
                await asyncio.wait([dialogue])
                self._console.print()
        if not dialogue.cancelled():
            dialogue.result()

    async def _deny_unasked(self, item: Pending) -> None:
        if not self._has_explained:
            self._has_explained = True
            self._display.notice(f"{NOBODY} {NOBODY_FIX}")
        with suppress(ControlError):
            await self._run.deny(item.id, NOBODY, by="endstop run")

    async def _ask(self, item: Pending) -> None:
        self._keyboard.discard()
        self._console.print(Text(), _panel(item, self._display.progress.meter()), sep="\n")
        while True:
            try:
                await (self._answer(item) if item.kind == "question" else self._rule_on(item))
            except ControlError as error:
                self._console.print(text(str(error), "red"))
                continue
            except EOFError:
                await self._deny_unasked(item)
            return

    async def _answer(self, item: Pending) -> None:
        if answer := await self._read("Your answer", "Enter declines"):
            await self._run.answer(item.id, answer, by=user())
        else:
            await self._run.deny(item.id, "They chose not to answer.", by=user())

    async def _rule_on(self, item: Pending) -> None:
        match (await self._read("Approve?", "y: yes, n: no, e: edit")).lower():
            case "y" | "yes":
                await self._run.approve(item.id, by=user())
            case "n" | "no":
                reason = await self._read("Reason", "the model reads it; Enter for none")
                await self._run.deny(item.id, reason, by=user())
            case "e" | "edit":
                edited = {name: await self._edit(name, value) for name, value in item.arguments.items()}
                await self._run.approve(item.id, None if edited == item.arguments else edited, by=user())
            case _:
                raise ControlError("Type y, n or e.")

    async def _edit(self, name: str, value: object) -> object:
        is_text = isinstance(value, str)
        while typed := await self._read(exact(name)[1:-1], f"{'text' if is_text else 'JSON'}; Enter keeps it"):
            try:
                return typed if is_text else from_json(typed, allow_inf_nan=False)
            except ValueError as error:
                self._console.print(text(f"That isn't JSON: {error}.", "red"))
        return value

    async def _read(self, question: str, hint: str) -> str:
        self._console.print(text(f"  {question} ", "bold") + text(f"[{hint}] ", "dim"), end="", soft_wrap=True)
        try:
            return await self._keyboard.line()
        except (asyncio.CancelledError, EOFError):
            self._console.print()
            raise


def _panel(item: Pending, meter: Text) -> Panel:
    title = {
        "approval": f"{item.agent} wants to call {item.tool}",
        "question": f"{item.agent} asks",
        "confirmation": f"{item.agent} wants its answer confirmed",
    }[item.kind]
    is_question = item.kind == "question"
    body = [text(str(item.arguments.get("question")))] if is_question else in_full(item)
    return Panel(
        Group(*body),
        title=text(title, "bold yellow"),
        title_align="left",
        subtitle=meter,
        subtitle_align="left",
        border_style="yellow",
        padding=(1, 1),
    )
