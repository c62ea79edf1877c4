"""Second chances: `undo`, `retry`, `fork`, `diff` and `export`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import starmap
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.text import Text

from endstop.agent.config import AgentConfig
from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display import comparison
from endstop.cli.display.effects import effect_lines
from endstop.cli.display.lines import BLANK, Line, print_lines
from endstop.cli.display.output import note, print_json, say, stdout, stdout_reserved, text
from endstop.cli.display.result import status_of
from endstop.cli.loading import load_agent
from endstop.cli.status import Status
from endstop.exceptions import ConfigError, ControlError, RunNotFoundError
from endstop.records.budget import Budget
from endstop.records.events import RunStarted
from endstop.records.ids import is_private_queue, run_queue

if TYPE_CHECKING:
    from endstop.client import Client
    from endstop.runs.handles.handle import RunHandle

AT_ONCE = 8

Served = Annotated[
    str | None,
    typer.Option("--agent", "-a", metavar="FILE[:NAME]", help="Serve it from here, if no worker has the agent."),
]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Also try again each undo that failed, although it may have run.")
]
Model = Annotated[str | None, typer.Option("--model", "-m", metavar="MODEL", help="By default the run's own.")]
MessageId = Annotated[
    str | None, typer.Option("--message", metavar="ID", help="In a conversation, the turn that answers this message.")
]


def _limit(help: str) -> Any:
    return typer.Option(min=1, metavar="N", help=help)


async def undo(
    id: options.RunId,
    message: MessageId = None,
    agent: Served = None,
    retry_failed: RetryFailed = False,
    as_json: options.Json = False,
) -> Status:
    """Undo the effects of an ended run or turn, and list them. Run it again to go on with what was left."""
    from endstop.cli.pollers import lookout
    from endstop.runs.handles.handle import start_undo

    async with _serving(agent, id) as (client, _):
        attempt = await start_undo(run := _get(client, id, message), retry_failed=retry_failed)
        async with lookout(client, attempt, note):
            await client.get(attempt).result()
        effects = await run.effects()
    if as_json:
        print_json(effects)
    else:
        print_lines(stdout(), effect_lines(effects, id) if effects else [])
        if not effects:
            note(f"The {'turn' if message else 'run'} has no effects.", "dim")
    return Status.FAILED if any(each.needs_attention for each in effects) else Status.OK


async def retry(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Runs that failed or were cut short.")
    ] = None,
    message: MessageId = None,
    ending: Annotated[str | None, typer.Option(metavar="NAME", help="In place of ids: all with this ending.")] = None,
    since: Annotated[float | None, options.duration_option("Of those, the ones that ended within this.")] = None,
    of: Annotated[str | None, typer.Option("--of", metavar="NAME", help="Of those, this agent's.")] = None,
    label: options.OnlyLabels = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the ids that would be retried.")] = False,
    model: Model = None,
    max_llm_calls: Annotated[int | None, _limit("By default the run's own.")] = None,
    max_tool_calls: Annotated[int | None, _limit("By default the run's own.")] = None,
    max_tokens: Annotated[int | None, _limit("By default the run's own.")] = None,
    max_cost_usd: Annotated[float | None, typer.Option(metavar="USD", help="By default the run's own.")] = None,
    agent: Served = None,
    as_json: options.Json = False,
) -> Status:
    """Go on from where runs or a turn ended in an error, repeating nothing, and print the new ids."""
    from endstop.cli.pollers import absence
    from endstop.client import reader_of
    from endstop.models.routing import check_model
    from endstop.runs.handles import failures
    from endstop.runs.handles.conversation import TurnHandle

    if bool(ids) == bool(ending) or (ids and (since or of or label)) or (ending and (not since or ending == "success")):
        raise ConfigError("Give either run ids, or an error and a time, as in: --ending max_llm_retries --since 2h")
    if message is not None and len(ids or ()) != 1:
        raise ConfigError("--message goes with the id of one conversation.")
    if model is not None:
        check_model(model)
    labels = options.read_labels(label)
    limits = options.given(
        max_llm_calls=max_llm_calls, max_tool_calls=max_tool_calls, max_tokens=max_tokens, max_cost_usd=max_cost_usd
    )
    async with _serving(agent, *(ids or [ending or ""]), in_place=message is not None) as (client, config):
        chosen = [(id, message) for id in ids or ()]
        if ending and since:
            earliest = datetime.now(UTC) - timedelta(seconds=since)
            chosen = await failures.to_retry(
                reader_of(client), ending, earliest, of or (config.name if config else None), labels
            )
            if config and (turns := sum(message is not None for _, message in chosen)):
                note(f"Failed turns left out: {turns}. Their own workers answer them, so retry those without --agent.")
                chosen = [(id, message) for id, message in chosen if message is None]
        if dry_run:
            for id, of_message in chosen:
                named = {"retry_of": id} | ({"of_message": of_message} if of_message else {})
                print_json(named) if as_json else say(f"{id} {of_message}" if of_message and not ids else id)
            return Status.OK
        turn = asyncio.Semaphore(AT_ONCE)

        async def one(id: str, message: str | None) -> "RunHandle[Any] | None":
            async with turn:
                run = _get(client, id, message)
                try:
                    budget = replace(await _budget(run), **limits) if limits else None
                    again = await run.retry(model=model, budget=budget)
                except (ControlError, ConfigError, RunNotFoundError) as error:
                    if len(chosen) == 1 and ids:
                        raise
                    note(str(error))
                    return None
                named = {"id": again.id} | ({"message": again.message_id} if isinstance(again, TurnHandle) else {})
                # In bulk, a message's id alone wouldn't say whose it is.
                line = named.get("message", again.id) if ids else " ".join(named.values())
                print_json({"retry_of": id} | named) if as_json else say(line)
                return again

        started = [each for each in await asyncio.gather(*starmap(one, chosen)) if each]
        statuses = [status_of(await each.result()) for each in started] if config else []
        if not chosen:
            note("There are no such runs that haven't been retried.", "dim")
        elif started and not config and (notice := await absence(client, started[0].id)):
            note(notice)
    return Status.FAILED if len(started) < len(chosen) or any(statuses) else Status.OK


async def fork(
    id: options.RunId,
    message: MessageId = None,
    step: Annotated[int, _limit("The model call to make anew.")] = 1,
    model: Model = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="In place of its own, or - for stdin.")
    ] = None,
    live_tools: Annotated[bool, typer.Option("--live-tools", help="Let the tools have their effects again.")] = False,
    agent: Served = None,
    as_json: options.Json = False,
) -> Status:
    """Rehearse a run or a turn from one of its steps, with no effect, and show where the two part."""
    from endstop.cli.pollers import lookout
    from endstop.runs.handles import diffing

    words = instructions and options.read_text(instructions)
    async with _serving(agent, id) as (client, config):
        run = _get(client, id, message)
        trial = await run.fork(step=step, model=model, instructions=words, agent=config, live_tools=live_tools)
        note(f"The fork is {trial.id}.", "dim")
        async with lookout(client, trial.id, note):
            result = await trial.result()
    found = await diffing.diff(run, client.get(trial.id))
    print_json(found) if as_json else comparison.print_diff(found)
    if live_tools and not as_json and (effects := await trial.effects()):
        print_lines(
            stdout(), [BLANK, Line(Text(), text("The fork's own effects", "bold")), *effect_lines(effects, trial.id)]
        )
    return status_of(result)


async def diff(
    left: Annotated[str, typer.Argument(metavar="ID", help="One run.")],
    right: Annotated[str, typer.Argument(metavar="OTHER", help="Another.")],
    message: MessageId = None,
    other_message: Annotated[str | None, typer.Option(metavar="ID", help="The same, for OTHER.")] = None,
    as_json: options.Json = False,
) -> None:
    """Show where two runs or turns part, and their calls, answers, scores and cost side by side."""
    from endstop.runs.handles import diffing

    client = await connect()
    found = await diffing.diff(_get(client, left, message), _get(client, right, other_message))
    print_json(found) if as_json else comparison.print_diff(found)


async def export(
    id: options.RunId,
    message: MessageId = None,
    out: Annotated[str, typer.Option("--out", "-o", metavar="FILE", help="Where to save it.")] = "run.json",
    force: Annotated[bool, typer.Option("--force", help="Write over a file that is there.")] = False,
) -> None:
    """Save an ended run or turn as a file that replays as a test, with no server or key."""
    from endstop.runs.handles import exporting

    if Path(out).exists() and not force:
        raise ConfigError(f"{out} is there already. Name another file with --out, or pass --force.")
    await exporting.export(_get(await connect(), id, message), out)
    note(f"Saved. In a test: await endstop.testing.replay(agent, {out!r})", "dim")


def _get(client: "Client", id: str, message_id: str | None) -> "RunHandle[Any]":
    from endstop.runs.handles.conversation import run_or_turn

    return run_or_turn(client.get(id), message_id)


async def _budget(run: "RunHandle[Any]") -> Budget:
    """The status of a turn that has ended has no budget, but its first event does."""
    if budget := (await run.status()).budget:
        return budget
    async for event in run.events(follow=False):
        if isinstance(event, RunStarted):
            return event.budget
    raise ControlError(f"{run.id!r} never got as far as having a budget to change. Retry it without those flags.")


@asynccontextmanager
async def _serving(
    reference: str | None, *ids: str, in_place: bool = False
) -> AsyncIterator[tuple["Client", AgentConfig[Any] | None]]:
    """The same command finds the same queue, so it takes up what an interrupted one left.

    A turn is retried `in_place`, on its conversation's queue. If that is a private one, it is served from here.
    """
    from endstop.client import on_queue, reader_of
    from endstop.worker import Worker

    with stdout_reserved():
        config = load_agent(reference) if reference else None
    client = await connect()
    if config:
        reader, queue = reader_of(client), run_queue(ids)
        for id in ids:  # A worker with no codec must not be given an encrypted run.
            with suppress(RunNotFoundError):
                await reader.check_codec(at := await reader.describe(id))
                if in_place and is_private_queue(at.description.task_queue):
                    queue = at.description.task_queue
        client = on_queue(client, queue)
    async with Worker(client, [config], wait_for_code=0) if config else nullcontext():
        yield client, config
