"""`endstop chat`: a conversation in the terminal, with a worker of its own or the fleet's."""

import asyncio
import shlex
import sys
import uuid
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from endstop.agent.config import AgentConfig
from endstop.cli import logs, options
from endstop.cli.connection import connect
from endstop.cli.display.dialogue import spoken
from endstop.cli.display.lines import print_lines
from endstop.cli.display.output import note, print_json, private_stdout
from endstop.cli.loading import load_agent
from endstop.cli.run_flags import with_run_flags
from endstop.cli.status import Status
from endstop.exceptions import ConfigError, ControlError
from endstop.records import ids
from endstop.records.result import AgentResult
from endstop.records.spec import RunInput

if TYPE_CHECKING:
    from endstop.client import Client

CLOSE_TIMEOUT = 10


@with_run_flags
def chat(
    agent: Annotated[
        str, typer.Argument(metavar="AGENT", help="FILE[:NAME] to serve it here, or the name of one that a worker has.")
    ],
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Take this conversation up, or begin it.")
    ] = None,
    model: Annotated[
        str | None, typer.Option("--model", "-m", metavar="MODEL", help="In place of the model of FILE's agent.")
    ] = None,
    close_after: Annotated[
        float | None, options.duration_option("A new conversation closes after this much idleness.")
    ] = None,
    *,
    run_options: dict[str, Any],
    task_queue: options.TaskQueue = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also log, with the traceback of a tool that raises.")
    ] = False,
    as_json: options.Json = False,
) -> Status:
    """Talk with an agent. The conversation lasts until you close it. Each line of a pipe is one message."""
    if verbose:
        logs.configure()
    with private_stdout() as out:
        chosen = _choose(agent, model, task_queue)
        if close_after and not isinstance(chosen, str):
            raise ConfigError("--close-after is for an agent that is given by name. A file's worker leaves with you.")
        # Bad arguments are refused before a server is started for them.
        name = chosen if isinstance(chosen, str) else chosen.name
        id = ids.new_run_id(name, uuid.uuid4()) if id is None else ids.check_id(id)
        is_seen = out.file.isatty() and sys.stderr.isatty() and bool(sys.stdin and sys.stdin.isatty())
        report = None if is_seen and not as_json else partial(_report, out, as_json)
        again = shlex.join(["endstop", "chat", agent, "--id", id, *(["--model", model] if model else [])])
        return asyncio.run(_chat(chosen, id, task_queue, run_options | {"close_after": close_after}, report, again))


def _choose(reference: str, model: str | None, task_queue: str | None) -> AgentConfig[Any] | str:
    from endstop.tools.base import check_name

    if not any(mark in reference for mark in ".:/\\"):
        if model:
            raise ConfigError("--model needs the agent's file. An agent that is given by name has its worker's model.")
        return check_name(reference, "An agent")
    if task_queue:
        raise ConfigError("--task-queue is for an agent that is given by name. A file's agent is served here.")
    config = load_agent(reference)
    return config.with_(model=model) if model else config


def _report(out: Console, as_json: bool, result: AgentResult[Any]) -> None:
    if as_json:
        print_json(result, out.file)
    else:
        print_lines(out, spoken(result))


async def _chat(
    agent: AgentConfig[Any] | str,
    id: str,
    task_queue: str | None,
    run_options: dict[str, Any],
    report: Callable[[AgentResult[Any]], None] | None,
    again: str,
) -> Status:
    from endstop.cli.chatting import Sitting
    from endstop.client import on_queue
    from endstop.worker import Worker

    name, model = (agent, "") if isinstance(agent, str) else (agent.name, agent.model)
    client, private = await connect(task_queue), ids.chat_queue(id)
    queue = await _task_queue_of(client, id, name, run_options.get("labels", {}))
    client = on_queue(client, queue or (client.task_queue if isinstance(agent, str) else private))
    conversation = client.conversation(id, agent, **run_options)
    sitting, is_served_here = Sitting(client, conversation, name, report), False
    async with AsyncExitStack() as stack:
        if isinstance(agent, AgentConfig) and client.task_queue == private:
            await stack.enter_async_context(Worker(client, [agent], wait_for_code=0))
            is_served_here = True
        elif isinstance(agent, AgentConfig):  # A worker there would be offered the runs of every other agent too.
            note(f"This conversation lives on the task queue {queue!r}, so the workers there answer it.")
        status = await sitting.hold(model, exists=queue is not None)
        if sitting.has_begun and not sitting.is_closed:
            note(f"The conversation stays open. Take it up with: {again}", "dim")
        elif sitting.has_begun:
            if is_served_here:  # No other worker would ever end it.
                with suppress(TimeoutError):
                    await asyncio.wait_for(client.get(id).result(), CLOSE_TIMEOUT)
            note("The conversation is closed.", "dim")
    return status


async def _task_queue_of(client: "Client", id: str, agent: str, labels: dict[str, str]) -> str | None:
    """None if the conversation hasn't begun. Another's is refused here, before any of its turns is shown."""
    from endstop.client import launcher_of
    from endstop.runs.starting.new_run import NewRun

    request = RunInput(agent=agent, input="", conversation=True, labels=labels)
    if not (at := await launcher_of(client).find(NewRun(id, request))):
        return None
    if not at.is_open:
        raise ControlError(f"{id!r} has been closed or has ended. Read it with: endstop show {shlex.quote(id)}")
    return at.description.task_queue
