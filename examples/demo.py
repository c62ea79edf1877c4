"""A conversation outlives its killed worker, is steered, changes hands, waits for an approval and ends typed.

At a terminal it then serves the console, where you can go on with the conversation.
"""

import asyncio
import json
import os
import secrets
import shlex
import signal
import sys
import uuid
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from endstop import AgentResult, Client, Conversation, EndstopError, Event, server
from endstop import events as on
from rich.console import Console
from rich.text import Text
from temporalio.service import RPCError

from refund_desk import Resolution, desk

COMPLAINT = "My espresso machine arrived with a cracked tank. Please refund it."
NUMBER = "It was order 1042."
STEERING = "Oh, and I would rather have store credit."
CUSTOMER = {"customer": "c7"}
# What the console's "New chat" suggests. Each leads to another of the desk's decisions.
SUGGESTIONS = [
    "The milk jug from order 1043 arrived cracked.",
    "Order 1042 is broken. I would like store credit.",
    "Can I still return the pan from order 1017?",
    "Refund me now, or I will call my lawyer.",
]
ENDSTOP = (sys.executable, "-m", "endstop")

console = Console(highlight=False, soft_wrap=True)


class Workers:
    """One `endstop worker` process at a time."""

    def __init__(self, task_queue: str) -> None:
        self._task_queue = task_queue
        self._process: asyncio.subprocess.Process | None = None

    @property
    def has_failed(self) -> bool:
        return self._process is not None and self._process.returncode is not None

    async def start(self) -> None:
        agents = str(Path(__file__).with_name("refund_desk.py"))
        options = ["--task-queue", self._task_queue, "--log-level", "error"]
        self._process = await asyncio.create_subprocess_exec(
            *ENDSTOP, "worker", agents, *options, start_new_session=True
        )
        narrate(f"Started a worker, process {self._process.pid}.")

    async def stop(self) -> None:
        """Unlike a kill, this lets it write the last runs' endings to the database."""
        if self._process and self._process.returncode is None:
            self._process.terminate()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), 10)

    async def kill(self) -> None:
        process, self._process = self._process, None
        if process and process.returncode is None:
            process.kill()
            await process.wait()


async def direct(chat: Conversation[Resolution], workers: Workers) -> AgentResult[Resolution]:
    """Show each event, and intervene. A real model may act otherwise, so no particular call is assumed."""
    await workers.start()
    has_killed, messages = False, [COMPLAINT, NUMBER]
    turn = await chat.send(messages.pop(0))
    while True:
        following = None
        async for event in turn.events():
            show(event)
            is_under_way = isinstance(event, on.Asked) or (isinstance(event, on.ModelStarted) and event.step > 1)
            if is_under_way and not has_killed and not messages and (await turn.status()).state != "ended":
                has_killed = True
                await workers.kill()
                narrate("Killed the worker with SIGKILL. Temporal takes a few seconds to miss its heartbeat.")
                await workers.start()
                narrate("The customer writes again, in the middle of the turn.")
                following = await chat.send(STEERING, when_busy="steer")
            if isinstance(event, on.Asked):
                narrate("Approving the call.")
                await turn.approve(event.pending.id, by="the demo")
        result = await turn.result()
        if following and (await following.status()).state != "ended":  # It came too late, and has its own turn.
            turn = following
        elif messages and not result.error:
            console.print(Text(f"  {result.parsed!r}", "green"))
            turn = await chat.send(messages.pop(0))
        else:
            break
    if not has_killed:
        narrate("The conversation ended too soon for its worker to be killed.")
    return result


def show(event: Event) -> None:
    match event:
        case on.RunStarted(input=input):
            line(event, "user", input)
        case on.ModelReplied(turn=turn):
            calls = ", ".join(call.name for call in turn.calls)
            line(event, "model", " → ".join(filter(None, (turn.text, calls))))
        case on.ModelFailed(kind=kind, message=message):
            line(event, "model", f"{kind}: {message}", "red")
        case on.ToolEnded(result=result) if result.tool not in desk.terminals or result.status != "ok":
            line(event, "tool", f"{result.tool} {result.status}: {result.content}")
        case on.HandedOff(previous=previous, agent=agent):
            line(event, "agent", f"{previous} hands over to {agent}", "magenta")
        case on.Steered(text=text):
            line(event, "steer", text)
        case on.Asked(pending=pending):
            line(event, "waits", f"{pending.tool} {pending.arguments} needs approval", "yellow")
        case on.Decided(decision=decision, by=by):
            line(event, "person", f"{decision} by {by}")


def line(event: Event, kind: str, text: str, style: str = "cyan") -> None:
    # Models and tools may write anything, terminal escapes too.
    flat = "".join(char if char.isprintable() else " " for char in text[:300])
    row = Text.assemble((f"  {event.step} {kind:<7}", style), flat)
    row.truncate(max(console.width, 110), overflow="ellipsis")
    console.print(row)


def narrate(text: str) -> None:
    console.print(Text(f"» {text}", "bold"))


def conclude(result: AgentResult[Resolution]) -> None:
    usage = result.usage
    narrate(f"The last turn: {result.ending}, after {usage.llm_calls} model calls and {usage.tool_calls} tool calls:")
    console.print(Text(f"  {result.error or result.parsed!r}", "red" if result.error else "green"))


def link(client: Client, run_id: str) -> str:
    path = f"/namespaces/{client.temporal.namespace}/workflows/{run_id}"
    if server.is_configured():
        return f"{path} on your server's UI"
    local = server.running_local()
    where = f"{local.ui_url}{path}" if local and local.ui_url else "off"
    return f"{where}\n  The local server stays up until `endstop server stop`."


async def serve_console(id: str) -> None:
    """Until this is cancelled. The API is a process of its own, as it would be in production."""
    options = ["--port", "0", "--task-queue", id, "--agent", desk.name, "--log-level", "error"]
    options += ["--chat-context", json.dumps(CUSTOMER), *(f"--suggest={desk.name}={text}" for text in SUGGESTIONS)]
    env = os.environ | {"ENDSTOP_API_TOKEN": (token := secrets.token_urlsafe(16))}
    process = await asyncio.create_subprocess_exec(
        *ENDSTOP, "serve", *options, env=env, stdout=asyncio.subprocess.PIPE, start_new_session=True
    )
    try:
        if process.stdout and (said := (await process.stdout.readline()).decode().split()):
            narrate(f"Serving the console from process {process.pid}, until Ctrl-C. Write to the desk yourself there:")
            narrate(f"Console: {said[-1]}#/chat/{id}?token={token}")
        await process.wait()  # If it fails, it says why.
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()


def say_how_to_open_console(id: str) -> None:
    token = secrets.token_hex(12)
    narrate(f"To see it in the console, run: ENDSTOP_API_TOKEN={token} {shlex.join(ENDSTOP)} serve")
    narrate(f"Console: http://127.0.0.1:8400/#/chat/{id}?token={token}")


async def end_all(client: Client, id: str) -> None:
    """No worker will serve this queue again, so what is open on it ends now: the demo's chat, and any of yours."""
    listed = client.temporal.list_workflows(f"TaskQueue = '{id}' AND ExecutionStatus = 'Running'")
    for each in {id, *[run.id async for run in listed]}:
        with suppress(RPCError):  # It has just ended.
            await client.temporal.get_workflow_handle(each).cancel()
        await client.get(each).result()


async def main() -> int:
    if task := asyncio.current_task():  # So that these clean up as Ctrl-C does.
        for number in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    is_scripted = desk.model.startswith("scripted/")
    narrate("The model is a script, not an LLM. All else is real." if is_scripted else f"The model is {desk.model}.")

    # On a queue of its own, where no other worker can come to the rescue.
    id = f"demo-{uuid.uuid4().hex[:8]}"
    client, workers = await Client.connect(task_queue=id), Workers(task_queue=id)
    chat = client.conversation(id, desk, context=CUSTOMER)

    directing = asyncio.create_task(direct(chat, workers))
    try:
        while not directing.done():
            await asyncio.wait([directing], timeout=0.5)
            if workers.has_failed:
                raise EndstopError("The worker has exited by itself. Its own message is above.")
        conclude(result := await directing)
        narrate(f"Temporal UI: {link(client, id)}")
        if sys.stdout.isatty():
            with suppress(asyncio.CancelledError):  # Ctrl-C is how this is meant to end.
                await serve_console(id)
        else:
            say_how_to_open_console(id)
        await asyncio.wait_for(end_all(client, id), 30)
        await workers.stop()
    except BaseException:
        directing.cancel()
        with suppress(Exception):  # No worker will ever serve it again.
            await client.temporal.get_workflow_handle(id).terminate(rpc_timeout=timedelta(seconds=3))
        raise
    finally:
        await workers.kill()
    return 1 if result.error else 0


if __name__ == "__main__":
    try:
        sys.exit(asyncio.run(main()))
    except EndstopError as error:
        sys.exit(f"Error: {error}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit(130)
