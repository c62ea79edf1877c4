"""`run_batch`: a bounded number of runs at a time, each written down as it ends."""

import asyncio
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from endstop import telemetry
from endstop.agent.config import AgentConfig
from endstop.batch import ids
from endstop.batch.items import Item, from_python
from endstop.batch.receipt import Receipt
from endstop.batch.results import Results, open_results
from endstop.client import Client
from endstop.exceptions import ConfigError, ServerError
from endstop.records.budget import count
from endstop.records.errors import AgentInvalidConfigError, AgentLLMPermanentError
from endstop.records.result import AgentResult
from endstop.runs import launch
from endstop.runs.reader import is_passing
from endstop.worker import Worker

CONCURRENCY = 20
# The client itself retries each attempt for some seconds, so these outlast a server's restart.
START_ATTEMPTS = 30
# A bad key, no credit, no access and no such model: none depends on the input.
ACCOUNT_STATUSES = (401, 402, 403, 404)


async def run_batch(
    client: Client,
    agent: AgentConfig[Any] | str,
    items: Iterable[Item | str],
    *,
    out: str | os.PathLike[str],
    concurrency: int = CONCURRENCY,
    own_worker: bool = False,
    on_progress: Callable[[Receipt], object] | None = None,
) -> Receipt:
    """Run `agent` on each item, and add a line of JSON to `out` as each run ends.

    Called again with the same `out`, after any interruption, it repeats no run and no row. Cancelling this call
    leaves its runs open, so that none is lost.

    Args:
        agent: A config or a name, as for `Client.start`.
        items: A bare string is an input whose id is its position, from 1.
        concurrency: The most runs at once. One that waits for a person counts.
        own_worker: Serve the runs from this process, on a task queue of the batch's own.
        on_progress: Receives the receipt so far, before any run starts and after each row.

    Returns:
        The receipt for every row in `out`, including those from before an interruption.

    Raises:
        ConfigError: An item is invalid, `out` is in use or isn't this batch's, or the agent can't run at all.
        ServerError: The Temporal server stayed unreachable, or it refused a request.
        EndstopError: A row couldn't be written.
    """
    count(concurrency, "concurrency")
    if own_worker and not isinstance(agent, AgentConfig):
        raise ConfigError(f"To bring its own worker a batch needs an AgentConfig, not the name {agent!r}.")
    launch.make_request(agent, "A check of the agent alone.", None, None, None)
    agent_id = ids.of_agent(agent, None if own_worker else client.task_queue)
    with open_results(Path(out), agent_id, from_python(items)) as results:
        if own_worker:
            client = Client(client.temporal, task_queue=f"endstop-{results.batch}")
        lanes = Lanes(client, agent, results, concurrency, on_progress)
        lanes.report()
        if own_worker and isinstance(agent, AgentConfig) and lanes.width:
            telemetry.configure()
            async with Worker(client, [agent], max_concurrent_steps=max(200, 2 * lanes.width)):
                await lanes.run()
        else:
            await lanes.run()
        return results.receipt()


class Lanes:
    """Each lane takes the next item when its run has ended.

    They go in the items' order, so after an interruption the runs that were left open are taken up first.
    """

    def __init__(
        self,
        client: Client,
        agent: AgentConfig[Any] | str,
        results: Results,
        concurrency: int,
        on_progress: Callable[[Receipt], object] | None,
    ) -> None:
        unfinished = results.unfinished()
        self.width = min(concurrency, len(unfinished))
        self._items = iter(unfinished)
        self._client, self._agent, self._results, self._on_progress = client, agent, results, on_progress
        self._held, self._has_row = 0, asyncio.Event()

    def report(self) -> None:
        if self._on_progress:
            self._on_progress(self._results.receipt())

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(self.width):
                    group.create_task(self._lane())
        except ExceptionGroup as errors:
            first = errors.exceptions[0]
            raise first from first.__cause__

    async def _lane(self) -> None:
        for item in self._items:
            result = await self._result(item)
            if self._results.is_empty and (fault := _setup_fault(result)):
                await self._hold(fault)
            self._results.append(item, result)
            self._has_row.set()
            self.report()

    async def _result(self, item: Item) -> AgentResult[Any]:
        id = ids.of_run(self._results.batch, item)
        for attempt in range(1, START_ATTEMPTS + 1):
            try:
                await self._client.start(self._agent, item.input, id=id, context=item.context)
                break
            except ServerError as error:
                if not is_passing(error) or attempt == START_ATTEMPTS:
                    raise
                await asyncio.sleep(1)
        # Untyped, so that the row holds the answer as the run recorded it.
        return await self._client.get(id).result()

    async def _hold(self, fault: str) -> None:
        """Wait for another run to write a row. If every lane fails this way, stop before more items are tried."""
        self._held += 1
        if self._held == self.width:
            self._results.abandon()
            raise ConfigError(f"{fault} The batch was stopped, and will start anew when it is run again.")
        await self._has_row.wait()


def _setup_fault(result: AgentResult[Any]) -> str | None:
    """Why the agent couldn't even begin, if so. Such a run did nothing, so making another repeats nothing."""
    match result.error:
        case _ if result.usage.total_tokens or result.usage.tool_calls:
            return None
        case AgentInvalidConfigError(message=message):
            return message
        case AgentLLMPermanentError(message=message, status=status) if status in ACCOUNT_STATUSES:
            return message
        case _:
            return None
