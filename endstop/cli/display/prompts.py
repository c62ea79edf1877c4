"""Asking the person at the terminal for approvals, answers and confirmations."""

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pydantic_core import from_json
from rich.console import Group
from rich.panel import Panel
from rich.text import Text

from endstop.cli.display.keyboard import Keyboard
from endstop.cli.display.lines import in_full, unread
from endstop.cli.display.live import LiveDisplay
from endstop.cli.display.output import exact, text
from endstop.cli.options import user
from endstop.exceptions import ControlError, ServerError
from endstop.records import events as on
from endstop.records.result import Pending

if TYPE_CHECKING:
    from endstop.runs.handles.handle import RunHandle

NOBODY = "There is no terminal, so nobody could be asked."
NOBODY_FIX = "To decide from elsewhere, use `endstop start` with a worker, then `endstop approve`."


class Prompter:
    """Asks about one pending item at a time. A prompt closes if its item is settled from elsewhere.

    It is shown anew if a message comes meanwhile. A caller that lends its `keyboard` deals with the end of input.
    """

    def __init__(
        self, run: "RunHandle[Any]", display: LiveDisplay, keyboard: Keyboard | None = None, command: str = "run"
    ) -> None:
        self._command = f"endstop {command}"
        self._run, self._display, self._console = run, display, display.console
        self._keyboard, self._may_deny = keyboard or Keyboard(), keyboard is None
        self._open: dict[str, asyncio.Future[None]] = {}
        self._changed, self._outdated = asyncio.Event(), asyncio.Event()
        self._has_explained = False

    def take(self, event: on.Event) -> None:
        if isinstance(event, on.Asked):
            self._open[event.pending.id] = asyncio.get_running_loop().create_future()
        if isinstance(event, on.Decided) and (settled := self._open.pop(event.id, None)):
            settled.set_result(None)
        if isinstance(event, on.Asked | on.SignalRefused):
            self._changed.set()
        if isinstance(event, on.MessageReceived | on.Steered) and self._open:
            self._outdated.set()
            self._changed.set()

    async def attend(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            self._outdated.clear()
            try:
                # A resumed run replays old events, so only the run can say what is pending now.
                for item in await self._run.pending():
                    if item.id in self._open and not self._outdated.is_set():
                        await self._settle(item)
            except ServerError:  # Following the events gives up if the outage lasts.
                await asyncio.sleep(1)
                self._changed.set()

    async def _settle(self, item: Pending) -> None:
        if not self._keyboard.is_open:
            await self._deny_unasked(item)
            return
        with self._display.held():
            dialogue, outdated = asyncio.create_task(self._ask(item)), asyncio.create_task(self._outdated.wait())
            ends: list[asyncio.Future[Any]] = [dialogue, outdated, self._open[item.id]]
            try:
                await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            finally:
                outdated.cancel()
                dialogue.cancel()
                await asyncio.wait([dialogue])
                self._console.print()
        if not dialogue.cancelled():
            dialogue.result()

    async def _deny_unasked(self, item: Pending) -> None:
        if not self._may_deny:
            return
        if not self._has_explained:
            self._has_explained = True
            self._display.notice(f"{NOBODY} {NOBODY_FIX}")
        with suppress(ControlError):
            await self._run.deny(item.id, NOBODY, by=self._command)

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
            case "n" | "no" if item.kind == "budget":  # No model would read a reason.
                await self._run.deny(item.id, by=user())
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
        "budget": f"{item.agent} needs more budget",
    }[item.kind]
    is_question = item.kind == "question"
    body = [text(str(item.arguments.get("question")))] if is_question else in_full(item)
    return Panel(
        Group(*body, *([Text(), *unread(item)] if item.messages else [])),
        title=text(title, "bold yellow"),
        title_align="left",
        subtitle=meter,
        subtitle_align="left",
        border_style="yellow",
        padding=(1, 1),
    )
