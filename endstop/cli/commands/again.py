"""Second chances: `undo`, `retry`, `fork`, `diff` and `export`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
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
from endstop.records.ids import retry_id, run_queue, undo_id

if TYPE_CHECKING:
    from endstop.client import Client
    from endstop.runs.handles.handle import RunHandle
    from endstop.runs.reading.reader import Reader

AT_ONCE = 8

Served = Annotated[
    str | None,
    typer.Option("--agent", "-a", metavar="FILE[:NAME]", help="Serve it from here, if no worker has the agent."),
]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Also try again each undo that failed, although it may have run.")
]
Model = Annotated[str | None, typer.Option("--model", "-m", metavar="MODEL", help="By default the run's own.")]


def _limit(help: str) -> Any:
    return typer.Option(min=1, metavar="N", help=help)


async def undo(
    id: options.RunId, agent: Served = None, retry_failed: RetryFailed = False, as_json: options.Json = False
) -> Status:
    """Undo an ended run's effects, newest first, and list them. Run it again to go on with what was left."""
    from endstop.cli.pollers import lookout
    from endstop.runs.handles.handle import start_undo

    async with _serving(agent, id) as (client, _):
        attempt = await start_undo(run := client.get(id), retry_failed=retry_failed)
        async with lookout(client, attempt, note):
            await client.get(attempt).result()
        effects = await run.effects()
    if as_json:
        print_json(effects)
    else:
        print_lines(stdout(), effect_lines(effects, id) if effects else [])
        if not effects:
            note("The run has no effects.", "dim")
    return Status.FAILED if any(each.needs_attention for each in effects) else Status.OK


async def retry(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="Runs that ended in an error.")] = None,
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
    """Go on from where runs ended in an error, repeating nothing, and print the new ids."""
    from endstop.cli.pollers import absence

    if bool(ids) == bool(ending) or (ids and (since or of or label)) or (ending and (not since or ending == "success")):
        raise ConfigError("Give either run ids, or an error and a time, as in: --ending max_llm_retries --since 2h")
    labels = options.read_labels(label)
    limits = options.given(
        max_llm_calls=max_llm_calls, max_tool_calls=max_tool_calls, max_tokens=max_tokens, max_cost_usd=max_cost_usd
    )
    async with _serving(agent, *(ids or [ending or ""])) as (client, config):
        chosen = ids or await _failed(client, ending or "", since or 0, of or (config.name if config else None), labels)
        if dry_run:
            for id in chosen:
                print_json({"retry_of": id}) if as_json else say(id)
            return Status.OK
        turn = asyncio.Semaphore(AT_ONCE)

        async def one(id: str) -> "RunHandle[Any] | None":
            async with turn:
                run = client.get(id)
                try:
                    budget = (await run.status()).budget if limits else None
                    again = await run.retry(model=model, budget=budget and replace(budget, **limits))
                except (ControlError, RunNotFoundError) as error:
                    if len(chosen) == 1 and ids:
                        raise
                    note(str(error))
                    return None
                print_json({"retry_of": id, "id": again.id}) if as_json else say(again.id)
                return again

        started = [each for each in await asyncio.gather(*map(one, chosen)) if each]
        statuses = [status_of(await each.result()) for each in started] if config else []
        if not chosen:
            note("There are no such runs that haven't been retried.", "dim")
        elif started and not config and (notice := await absence(client, started[0].id)):
            note(notice)
    return Status.FAILED if len(started) < len(chosen) or any(statuses) else Status.OK


async def fork(
    id: options.RunId,
    step: Annotated[int, _limit("The model call to make anew.")] = 1,
    model: Model = None,
    instructions: Annotated[
        str | None, typer.Option(metavar="TEXT", help="In place of its own, or - for stdin.")
    ] = None,
    live_tools: Annotated[bool, typer.Option("--live-tools", help="Let the tools have their effects again.")] = False,
    agent: Served = None,
    as_json: options.Json = False,
) -> Status:
    """Rehearse a run from one of its steps, with no effect, and show where the two part."""
    from endstop.cli.pollers import lookout
    from endstop.runs.handles import diffing

    words = instructions and options.read_text(instructions)
    async with _serving(agent, id) as (client, config):
        run = client.get(id)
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
    as_json: options.Json = False,
) -> None:
    """Show where two runs part, and their calls, answers, scores and cost side by side."""
    from endstop.runs.handles import diffing

    client = await connect()
    found = await diffing.diff(client.get(left), client.get(right))
    print_json(found) if as_json else comparison.print_diff(found)


async def export(
    id: options.RunId,
    out: Annotated[str, typer.Option("--out", "-o", metavar="FILE", help="Where to save it.")] = "run.json",
    force: Annotated[bool, typer.Option("--force", help="Write over a file that is there.")] = False,
) -> None:
    """Save an ended run as a file that replays as a test, with no server or key."""
    from endstop.testing import recording

    if Path(out).exists() and not force:
        raise ConfigError(f"{out} is there already. Name another file with --out, or pass --force.")
    await recording.export((await connect()).get(id), out)
    note(f"Saved. In a test: await endstop.testing.replay(agent, {out!r})", "dim")


@asynccontextmanager
async def _serving(reference: str | None, *ids: str) -> AsyncIterator[tuple["Client", AgentConfig[Any] | None]]:
    """The same command finds the same queue, so it takes up what an interrupted one left."""
    from endstop.client import Client
    from endstop.runs.reading.reader import Reader
    from endstop.worker import Worker

    with stdout_reserved():
        config = load_agent(reference) if reference else None
    client = await connect()
    if config:
        for id in ids:  # A worker with no codec must not be given an encrypted run.
            with suppress(RunNotFoundError):
                await (reader := Reader(client.temporal)).check_codec(await reader.describe(id))
        client = Client(client.temporal, task_queue=run_queue(ids))
    async with Worker(client, [config], wait_for_code=0) if config else nullcontext():
        yield client, config


async def _failed(client: "Client", ending: str, since: float, agent: str | None, labels: dict[str, str]) -> list[str]:
    """Oldest first. Sub-agents, rehearsals, conversations and runs that were retried or undone by hand are left out."""
    from endstop.runs.reading.reader import Reader
    from endstop.runs.starting import retry_fork

    reader, earliest, found = Reader(client.temporal), datetime.now(UTC) - timedelta(seconds=since), []
    async for run in client.list(agent=agent, ending=ending, labels=labels):
        if not run.ended_at or run.ended_at < earliest or await _exists(reader, retry_id(run.id)):
            continue
        with suppress(ControlError, RunNotFoundError):
            retry_fork.check_top_level_run(
                state := (await reader.replay(await reader.describe(run.id))).state, "retried"
            )
            was_given_up = state.spec.settings.on_error != "undo" and await _exists(reader, undo_id(run.id))
            if not (state.request.rehearses or was_given_up):
                found.append(run.id)
    return found[::-1]


async def _exists(reader: "Reader", id: str) -> bool:
    with suppress(RunNotFoundError):
        return bool(await reader.describe(id))
    return False
