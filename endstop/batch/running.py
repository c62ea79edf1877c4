"""`run_batch`: a bounded number of runs at a time, each written down as it ends."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from endstop import telemetry
from endstop.agent.config import AgentConfig
from endstop.batch import ids
from endstop.batch.faults import Attempt, is_suspect
from endstop.batch.items import Item, from_python
from endstop.batch.receipt import Receipt
from endstop.batch.results import Results, open_results
from endstop.client import Client
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records.budget import count
from endstop.runs import launch
from endstop.runs.handle import RunHandle
from endstop.runs.patience import PASSING, patiently
from endstop.worker import Worker

CONCURRENCY = 20
# So many suspect endings in a row stop the batch. Fewer may be their rows' own.
MOST_SUSPECTS = 3
GO_ON = "The provider or the setup failed, and is back. Carry on with the task, and don't redo what is done."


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
        ConfigError: An item is invalid, `out` is in use or isn't this batch's, or runs failed for a cause that is
            no row's own, such as a missing key or spent credit. Once that is mended, the same call goes on.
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
        # Those that ended as suspects, each with how many runs had been started by then.
        self._suspects: list[tuple[Attempt, int]] = []
        self._again: deque[Attempt] = deque()
        self._started = 0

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
        self._settle_suspects()

    async def _lane(self) -> None:
        while len(self._suspects) < MOST_SUSPECTS and (attempt := self._next()):
            number = self._started = self._started + 1
            await self._run(attempt)
            if is_suspect(attempt.result):
                self._suspects.append((attempt, self._started))
                continue
            self._write(attempt)
            # This run began after those had failed, and it worked. If one fails so twice, the fault is its own.
            cleared = [suspect for suspect, started in self._suspects if started < number]
            self._suspects = [(suspect, started) for suspect, started in self._suspects if started >= number]
            for suspect in cleared:
                if suspect.is_retry:
                    self._write(suspect)
                else:
                    self._again.append(Attempt(suspect.item, suspect.results, is_retry=True))

    def _next(self) -> Attempt | None:
        if self._again:
            return self._again.popleft()
        return Attempt(item, []) if (item := next(self._items, None)) else None

    async def _run(self, attempt: Attempt) -> None:
        """Make a run, or take one up. Suspects that an earlier call left are passed over."""
        while True:
            item, after = attempt.item, attempt.after
            run = self._client.get(ids.of_run(self._results.batch, item, len(attempt.results) + 1))
            had_ended = self._results.is_resumed and await _has_ended(run)
            input = GO_ON if after else item.input
            await patiently(
                partial(self._client.start, self._agent, input, id=run.id, context=item.context, after=after), PASSING
            )
            # Untyped, so that the row holds the answer as the run recorded it.
            attempt.results.append(result := await run.result())
            if not (had_ended and is_suspect(result)):
                return

    def _write(self, attempt: Attempt) -> None:
        self._results.append(attempt.item, attempt.result)
        self.report()

    def _settle_suspects(self) -> None:
        left = [attempt for attempt, _ in self._suspects]
        if len(left) < MOST_SUSPECTS:  # The items ran out before anything showed whose fault these were.
            is_own = [each.is_retry or each.result.ending == "max_llm_retries" for each in left]
            for attempt in itertools.compress(left, is_own):
                self._write(attempt)
            left = [attempt for attempt, own in zip(left, is_own, strict=True) if not own]
        if not left:
            return
        cause = left[0].result.error
        assert cause
        if self._results.is_empty and not any(each.result.usage.total_tokens or each.after for each in left):
            self._results.abandon()
            raise ConfigError(f"The batch was stopped, and will start anew when it is run again. {cause.message}")
        unfinished = self._results.receipt().unfinished
        raise ConfigError(
            f"The batch was stopped with {unfinished:,} items to go. Run it again once this is mended: {cause.message}"
        )


async def _has_ended(run: RunHandle[Any]) -> bool:
    try:
        return (await patiently(run.status, PASSING)).state == "ended"
    except RunNotFoundError:
        return False
