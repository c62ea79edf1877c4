"""`endstop run`: one run from start to end, with a worker of its own."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from endstop import interrupts
from endstop.agent.config import AgentConfig
from endstop.cli import logs, options
from endstop.cli.connection import connect, reuse
from endstop.cli.display.live import LiveDisplay
from endstop.cli.display.output import stderr, stdout_reserved
from endstop.cli.display.prompts import Prompter
from endstop.cli.display.result import print_result
from endstop.cli.exits import leave_at_once
from endstop.cli.investigator import investigator
from endstop.cli.loading import load_agent
from endstop.cli.options import duration_option, given
from endstop.cli.run_flags import with_run_flags
from endstop.cli.status import Status
from endstop.cli.tasks import first_of
from endstop.exceptions import ConfigError
from endstop.records.result import AgentResult

if TYPE_CHECKING:
    from endstop.runs.handles.handle import RunHandle

BUDGET = "Budget (by default the agent's own)"


def _count(help: str) -> Any:
    return typer.Option(min=1, metavar="N", help=help, rich_help_panel=BUDGET)


@with_run_flags
def run(
    input: options.Input = None,
    file: options.Files = None,
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="MODEL", help="By default the agent's own, or ENDSTOP_MODEL."),
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option("--agent", "-a", metavar="FILE[:NAME]", help="Your own agent, or a module's."),
    ] = None,
    allow_commands: Annotated[
        bool, typer.Option("--allow-commands", help="Let the built-in agent run commands that you approve.")
    ] = False,
    id: Annotated[
        str | None, typer.Option("--id", metavar="ID", help="Running again with this id resumes the run.")
    ] = None,
    after: options.After = None,
    *,
    run_options: dict[str, Any],
    protocol: Annotated[
        Literal["native", "json"] | None, typer.Option(help="json is for a model with no native tool calls.")
    ] = None,
    max_llm_calls: Annotated[int | None, _count("Model calls, including failed ones.")] = None,
    max_tool_calls: Annotated[int | None, _count("After this many, the model is asked for its answer.")] = None,
    max_tokens: Annotated[int | None, _count("Input and output tokens.")] = None,
    max_cost_usd: Annotated[
        float | None, typer.Option(metavar="USD", help="If the price is known.", rich_help_panel=BUDGET)
    ] = None,
    max_duration: Annotated[
        float | None, duration_option("Working time, checked between steps.", rich_help_panel=BUDGET)
    ] = None,
    deadline: Annotated[
        float | None, duration_option("Time since the start. It interrupts anything.", rich_help_panel=BUDGET)
    ] = None,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also log, with the traceback of a tool that raises.")
    ] = False,
    as_json: options.Json = False,
) -> Status:
    """Run an agent here and watch it. The built-in one answers questions about the current folder."""
    if verbose:
        logs.configure()
    start = run_options | {"id": id, "after": after}
    limits = given(
        max_llm_calls=max_llm_calls,
        max_tool_calls=max_tool_calls,
        max_tokens=max_tokens,
        max_cost_usd=max_cost_usd,
        max_duration=max_duration,
        deadline=deadline,
    )
    with stdout_reserved():
        config = _choose(agent, model, allow_commands)
        budget = replace(config.budget, **limits) if limits else None
        if changes := given(model=model, protocol=protocol, budget=budget):
            config = config.with_(**changes)
        result = asyncio.run(_run(config, options.read_parts(input, file, "INPUT"), start))
    return print_result(result, as_json=as_json)


def _choose(reference: str | None, model: str | None, commands: bool) -> AgentConfig[Any]:
    if reference is not None:
        if commands:
            raise ConfigError("--allow-commands is for the built-in agent. Give yours a command_tool.")
        return load_agent(reference)
    if not (model := model or os.environ.get("ENDSTOP_MODEL")):
        raise ConfigError(
            "No model is chosen. Pass one, as in --model claude-sonnet-5-5 or --model ollama/qwen3, "
            "or set ENDSTOP_MODEL. For an agent of your own, pass --agent FILE."
        )
    return investigator(model, Path.cwd(), commands=commands)


async def _run(agent: AgentConfig[Any], input: object, start: dict[str, Any]) -> AgentResult[Any]:
    from endstop.cli.pollers import lookout
    from endstop.runner import abandon, prepare_private, private_run

    new = await prepare_private(agent, input, start)
    reused = await reuse(client := await connect(), start["id"])
    async with private_run(agent, new, client) as (run, _):
        try:
            async with LiveDisplay(stderr(), run.id) as display, lookout(client, run.id, display.notice):
                if reused:
                    display.notice(reused)
                await _attend(run, display)
        except BrokenPipeError:  # Nobody is watching, and no other worker would ever end this run.
            await abandon(run)
            raise
        # As JSON data, which is how `endstop result` gives it too.
        return await client.get(run.id).result()


async def _attend(run: "RunHandle[Any]", display: LiveDisplay) -> None:
    """Show the run, prompt for what it awaits, and cancel it on Ctrl-C, until it has ended."""
    prompter, interrupted = Prompter(run, display), asyncio.Event()

    async def follow() -> None:
        async for event in run.events():
            display.take(event)
            prompter.take(event)

    async def cancel_on_request() -> None:
        await interrupted.wait()
        display.notice("Cancelling. Press Ctrl-C again to leave at once.")
        await run.cancel()
        await asyncio.Future()

    with _interruptible(interrupted.set):
        await first_of(follow(), prompter.attend(), cancel_on_request())


def _interruptible(cancel: Callable[[], None]) -> AbstractContextManager[None]:
    """The first SIGINT or SIGTERM calls `cancel`. The second leaves, even if a tool blocks the event loop."""
    loop = asyncio.get_running_loop()

    def first(*_: object) -> None:
        interrupts.handle(leave_at_once)
        loop.call_soon_threadsafe(cancel)

    return interrupts.handled(first)
