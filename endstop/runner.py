"""`run_agent`: a run from start to end in one call, with a worker of its own."""

import asyncio
import logging
import shlex
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar, Unpack

from endstop.agent.config import AgentConfig
from endstop.client import Client, launcher_of, on_queue, reader_of
from endstop.exceptions import ConfigError, EndstopError
from endstop.records import ids
from endstop.records.result import AgentResult
from endstop.runs.finding import summaries
from endstop.runs.handles.handle import RunHandle
from endstop.runs.reading.reader import Reader
from endstop.runs.starting.launcher import prepare
from endstop.runs.starting.new_run import Input, NewRun
from endstop.runs.starting.options import StartOptions
from endstop.worker import Worker

T = TypeVar("T")
In = TypeVar("In")

log = logging.getLogger("endstop")

CANCEL_TIMEOUT = 10
LOOK_EVERY = 3.0


async def run_agent(
    agent: AgentConfig[T, In],
    input: Input[In],
    *,
    client: Client | None = None,
    **options: Unpack[StartOptions],
) -> AgentResult[T]:
    """Run `agent` in this process and return its result. A run that fails sets `error` on the result.

    It uses the server of `client`, else the configured one, else a local one. If the process dies, calling this
    again with the same `id` resumes the run. If the task that awaits it is cancelled, so is the run. The other
    arguments are those of `Client.start`.

    Raises:
        ConfigError: An argument is malformed, `id` belongs to another agent's run, or the run `after` hasn't ended.
        RunNotFoundError: No run has the id `after`.
        ServerError: The Temporal server can't be reached, or it refused the request.
    """
    async with private_run(agent, await prepare_private(agent, input, options), client) as (run, private):
        telling = asyncio.create_task(_tell_of_waits(run, reader_of(private)))
        try:
            return await run.result()
        finally:
            telling.cancel()


async def _tell_of_waits(run: RunHandle[Any], reader: Reader) -> None:
    """Log each item that awaits a person, since the script would otherwise seem to hang."""
    told: set[str] = set()
    version = None
    while True:
        await asyncio.sleep(LOOK_EVERY)
        with suppress(EndstopError):
            at = await reader.describe(run.id)
            if at.version == version or not (await summaries.summarise(at.description)).state.startswith("needs_"):
                continue
            for item in await run.pending():
                if item.id not in told:
                    told.add(item.id)
                    verb = "answer" if item.kind == "question" else "approve"
                    command = shlex.join(["endstop", verb, run.id, item.id])
                    log.warning("The run waits for a person, on %s. Go on with: %s", item.tool or item.kind, command)
            version = at.version


async def prepare_private(agent: AgentConfig[Any], input: object, options: Mapping[str, Any]) -> NewRun:
    """Call this before connecting, so that bad input is refused before a local server is started for it."""
    if not isinstance(agent, AgentConfig):
        raise ConfigError(f"run_agent takes an AgentConfig, not {agent!r}. Start one by name with Client.start.")
    return await prepare(agent, input, options)


@asynccontextmanager
async def private_run(
    agent: AgentConfig[T], new: NewRun, client: Client | None
) -> AsyncIterator[tuple[RunHandle[T], Client]]:
    """Start the run with a worker of its own, on a task queue that comes from its id. Gives it and its client."""
    client = client or await Client.connect()
    private = on_queue(client, ids.run_queue(new.id))
    # If the id is another's, its run may be waiting on this very queue, and our worker must not serve it.
    await launcher_of(private).find(new)
    async with Worker(private, [agent], wait_for_code=0):
        run = private.get(new.id, agent)
        try:
            await launcher_of(private).begin(new)
            yield run, private
        except asyncio.CancelledError:
            # No other worker serves this queue, so a run that was left would never end.
            with suppress(EndstopError):
                await abandon(run)
            raise


async def abandon(run: RunHandle[Any]) -> None:
    """Cancel a private run, and give it a moment to end while its worker is still up."""
    with suppress(TimeoutError):
        async with asyncio.timeout(CANCEL_TIMEOUT):
            await run.cancel()
            await run.result()
