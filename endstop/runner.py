"""`run_agent`: a run from start to end in one call, with a worker of its own."""

import asyncio
import logging
import shlex
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

from endstop.agent.config import AgentConfig
from endstop.client import Client
from endstop.exceptions import ConfigError, EndstopError, RunNotFoundError
from endstop.records import ids
from endstop.records.labels import check_labels
from endstop.records.result import AgentResult
from endstop.runs.finding import summaries
from endstop.runs.handles.handle import RunHandle
from endstop.runs.reading.reader import Reader
from endstop.runs.starting import launch
from endstop.runs.starting.launch import Input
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
    id: str | None = None,
    context: Mapping[str, Any] | None = None,
    allowed_tools: Sequence[str] | None = None,
    after: str | None = None,
    labels: Mapping[str, str] | None = None,
    client: Client | None = None,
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
    options: dict[str, Any] = {"id": id, "context": context, "allowed_tools": allowed_tools, "after": after}
    async with private_run(agent, input, client=client, labels=labels, **options) as (run, private):
        telling = asyncio.create_task(_tell_of_waits(run, Reader(private.temporal)))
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
                    log.warning("The run waits for a person, on %s. Go on with: %s", item.tool, command)
            version = at.version


@asynccontextmanager
async def private_run(
    agent: AgentConfig[T], input: object, *, id: str | None, client: Client | None, **options: Any
) -> AsyncIterator[tuple[RunHandle[T], Client]]:
    """A run and its client. It has a worker of its own, on a task queue that is derived from the run's id."""
    if not isinstance(agent, AgentConfig):
        raise ConfigError(f"run_agent takes an AgentConfig, not {agent!r}. Start one by name with Client.start.")
    # Bad input is refused before a server is started for it.
    await (content := launch.content_of(agent, input)).check()
    launch.make_request(agent, content, options.get("context"), options.get("allowed_tools"), options.get("after"))
    check_labels(options.get("labels"))
    is_named, id = id is not None, launch.run_id(agent.name, id)
    temporal = (client := client or await Client.connect()).temporal
    if is_named:  # Another agent's run must not be served by a worker that lacks its tools.
        with suppress(RunNotFoundError):
            await summaries.check_agent((await Reader(temporal).describe(id)).description, agent.name)
    private = Client(temporal, task_queue=ids.run_queue(id), artifacts=client.artifacts)
    async with Worker(private, [agent], wait_for_code=0):
        run = private.get(id, agent)
        try:
            yield await private.start(agent, content, id=id, **options), private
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
