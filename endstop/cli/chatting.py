"""One sitting at a conversation: reading messages, and following each turn to its end."""

import asyncio
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from endstop import interrupts
from endstop.cli.display.dialogue import Dialogue
from endstop.cli.display.keyboard import Keyboard
from endstop.cli.display.lines import BLANK, heading, indented, print_lines
from endstop.cli.display.live import LiveDisplay
from endstop.cli.display.output import note, stderr, text
from endstop.cli.display.prompts import Prompter
from endstop.cli.exits import leave_at_once
from endstop.cli.options import read_line, read_parts
from endstop.cli.pollers import lookout
from endstop.cli.status import Status
from endstop.cli.tasks import first_of
from endstop.client import Client
from endstop.exceptions import ConfigError, ControlError
from endstop.files.file import File
from endstop.records import events as on
from endstop.records.result import AgentResult
from endstop.runs.handles.conversation import Conversation

HELP = "/file PATH attaches · Ctrl-C cancels a turn · /quit leaves · /close ends it"
PROMPT = "  ❯  "  # noqa: RUF001
RECENT_TURNS = 5
RECENT_EVENTS = 300


class Sitting:
    """`report` is given the result of each message that was sent from here. Without it, answers are only shown."""

    def __init__(
        self,
        client: Client,
        conversation: Conversation[Any],
        agent: str,
        report: Callable[[AgentResult[Any]], None] | None,
    ) -> None:
        self.is_closed = self.has_begun = False
        self._client, self._conversation, self._run = client, conversation, client.get(conversation.id)
        self._agent, self._report = agent, report
        self._console: Console = stderr()
        self._keyboard = Keyboard(last_line="/quit")
        self._is_typed = self._keyboard.is_open
        self._dialogue = Dialogue(conversation.id, agent, answers=self._is_typed)
        self._files: list[File] = []
        # The messages that the journal has shown so far and that have no answer yet, oldest first.
        self._unanswered: dict[str, None] = {}
        self._cursor, self._status = 0, Status.OK
        self._interrupted, self._is_reading = asyncio.Event(), False

    async def hold(self, model: str, *, exists: bool) -> Status:
        """Until the input ends. A script's status says whether any of its turns failed."""
        self._loop, self.has_begun = asyncio.get_running_loop(), exists
        print_lines(self._console, [heading(self._agent, model, self._run.id)])
        if self._is_typed:
            self._keyboard.listen()
            print_lines(self._console, [indented(text(HELP, "dim")), BLANK])
        with interrupts.handled(self._interrupt):
            goes_on = await self._take_up() if exists else True
            while goes_on and (line := await self._read()) is not None:
                try:
                    goes_on = await self._obey(line)
                except ConfigError as error:
                    if not self._is_typed:
                        raise
                    print_lines(self._console, [indented(text(str(error), "red"))])
        return Status.OK if self._is_typed else self._status

    def _interrupt(self, number: int, _: object) -> None:
        is_stuck = self._interrupted.is_set() or (self._is_reading and not self._is_typed)
        if number == signal.SIGTERM or is_stuck:
            leave_at_once()
        interrupts.handle(leave_at_once)  # Until the loop has taken this one, since a tool may be blocking it.
        self._loop.call_soon_threadsafe(self._take_interrupt)

    def _take_interrupt(self) -> None:
        interrupts.handle(self._interrupt)
        if self._is_reading:
            note("\nNo turn is running. Ctrl-D leaves.", "dim")
            self._prompt()
        else:
            self._interrupted.set()

    async def _take_up(self) -> bool:
        """Show the last turns, and follow any that is still open."""
        events = await self._recent()
        begun = {event.id: event.cursor for event in events if isinstance(event, on.TurnStarted)}
        for event in events:
            self._track(event)
        last = events[-1].cursor if events else 0
        # An open turn is followed from its start, so that the prompts and the meter know all of it.
        self._cursor = next((begun[id] - 1 for id in self._unanswered if id in begun), last)
        if self._is_typed and begun:
            first = list(begun.values())[-RECENT_TURNS:][0]
            if first > 2:
                note(f"     … `endstop show {self._run.id}` has the earlier turns.", "dim")
            past = (event for event in events if first <= event.cursor <= self._cursor)
            print_lines(self._console, [line for event in past for line in self._dialogue.lines(event)])
        return await self._catch_up()

    async def _catch_up(self) -> bool:
        """Follow the turns of messages that came from elsewhere. Return whether the person is still here."""
        while self._unanswered:
            if not await self._attend(next(iter(self._unanswered))):
                return False
        return True

    def _track(self, event: on.Event) -> None:
        if isinstance(event, on.MessageReceived):
            self._unanswered[event.id] = None
        elif isinstance(event, on.TurnStarted):  # Its message may be from before the events that were read.
            self._unanswered = {event.id: None} | self._unanswered
        elif isinstance(event, on.TurnEnded):
            self._unanswered = {id: None for id in self._unanswered if id not in event.ids}

    async def _recent(self) -> list[on.Event]:
        """The journal's end, from the start of a turn or before."""
        cursor, count = (await self._run.status()).cursor, RECENT_EVENTS
        while True:
            events = [event async for event in self._run.events(max(0, cursor - count), follow=False)]
            if any(isinstance(event, on.TurnStarted) for event in events):
                return events
            if count >= cursor:
                if any(isinstance(event, on.RunStarted) for event in events):
                    raise ConfigError(f"{self._run.id!r} is a run, and not a conversation. Use another id.")
                return events
            count *= 4

    async def _read(self) -> str | None:
        self._is_reading = True
        try:
            if not self._is_typed:
                return await asyncio.to_thread(read_line)
            self._prompt()
            return await self._keyboard.line()
        except EOFError:
            self._console.print()
            return None
        finally:
            self._is_reading = False

    def _prompt(self) -> None:
        self._console.print(text(PROMPT, "bold blue"), end="", soft_wrap=True)

    async def _obey(self, line: str) -> bool:
        """Act on a line, and return whether to read another."""
        command, _, rest = line.partition(" ")
        if line == "/quit":
            return False
        if line == "/close":
            await self._conversation.close()
            self.is_closed = True
            return False
        if command == "/file":
            self._attach(rest.strip())
        elif line.startswith("/") and command[1:].isalpha():  # A path, such as /etc/hosts, may begin a message.
            raise ConfigError(HELP if line == "/help" else f"There is no command {line}. {HELP}")
        elif line or self._files:
            turn = await self._conversation.send([line, *self._files] if line else self._files)
            self._files, self.has_begun = [], True
            self._dialogue.own.add(turn.message_id)
            return await self._attend(turn.message_id) and (not self._is_typed or await self._catch_up())
        return True

    def _attach(self, path: str) -> None:
        if not path:
            raise ConfigError("Give the file's path: /file PATH")
        if any(mark in path for mark in ("'", '"', "\\")) and sys.platform != "win32":
            with suppress(ValueError):  # A terminal quotes the path of a file that is dropped on it.
                [path] = shlex.split(path)
        if path.startswith("~/"):
            path = str(Path.home() / path[2:])
        [file] = read_parts(None, [path], "PATH")
        assert isinstance(file, File)
        self._files.append(file)
        print_lines(self._console, [indented(text(f"+ {Path(path).name} goes with the next message.", "cyan"))])

    async def _attend(self, id: str) -> bool:
        """Follow the conversation until the message `id` is answered. Return whether the person is still here."""
        turn, is_own = self._conversation.turn(id), id in self._dialogue.own
        display = LiveDisplay(self._console, self._run.id, narrator=self._dialogue)
        # With no terminal, a turn of our own is denied what it asks for. That of another waits for its person.
        if self._is_typed or not is_own:
            prompter = Prompter(self._run, display, self._keyboard)
        else:
            prompter = Prompter(turn, display, command="chat")

        async def follow() -> AgentResult[Any]:
            async for event in self._run.events(self._cursor):
                display.take(event)
                prompter.take(event)
                self._cursor = max(self._cursor, event.cursor)
                self._track(event)
                if isinstance(event, on.TurnEnded) and id in event.ids:
                    return event.result
            raise ControlError(f"The conversation has ended as {(await self._run.result()).ending}.")

        async def cancel_on_request() -> None:
            await self._interrupted.wait()
            display.notice("Cancelling this turn. Press Ctrl-C again to leave at once.")
            await turn.cancel()
            await asyncio.Future()

        async def leave_on_request() -> None:
            await self._keyboard.ended.wait()

        async with display, lookout(self._client, self._run.id, display.notice):
            result = await first_of(follow(), prompter.attend(), cancel_on_request(), leave_on_request())
        was_interrupted = self._interrupted.is_set()
        self._interrupted.clear()
        if result and is_own:
            if self._report:
                self._report(result)
            self._status = Status.FAILED if result.error else self._status
        if was_interrupted and not self._is_typed:
            self._status = Status.INTERRUPTED
            return False
        return result is not None
