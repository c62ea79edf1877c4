"""`run_batch`: a bounded number of runs at a time, each written down as it ends."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import AsyncExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from endstop import telemetry
from endstop.agent.config import AgentConfig
from endstop.batch import identity, parts, rehearsing
from endstop.batch.faults import Attempt, is_suspect
from endstop.batch.funds import Funds, StoppedByQuotaError, has_ended, lack_of
from endstop.batch.items import Item, checked, from_python, loaded
from endstop.batch.places import Places
from endstop.batch.receipt import Receipt
from endstop.batch.results import Results, open_results
from endstop.batch.retrying import Retries
from endstop.client import Client, on_queue, reader_of
from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.files.content import Content
from endstop.records import ids
from endstop.records.budget import count
from endstop.records.labels import EVAL_LABEL
from endstop.runs.handles.handle import RunHandle
from endstop.runs.reading.patience import PASSING, patiently
from endstop.runs.starting import new_run
from endstop.runs.starting import priority as priorities
from endstop.runs.starting.options import RunOptions
from endstop.worker import Worker

CONCURRENCY = 20
# So many suspect endings in a row stop the batch. Fewer may be their rows' own.
MOST_SUSPECTS = 3
GO_ON = "The provider or the setup failed, and is back. Carry on with the task, and don't redo what is done."


async def run_batch(
    client: Client,
    agent: AgentConfig[Any] | str,
    items: Iterable[object],
    *,
    out: str | os.PathLike[str],
    concurrency: int = CONCURRENCY,
    own_worker: bool = False,
    retry_failed: bool = False,
    retry_cut_short: int | None = None,
    labels: Mapping[str, str] | None = None,
    priority: int = priorities.BATCH,
    on_progress: Callable[[Receipt], object] | None = None,
) -> Receipt:
    """Run `agent` on each item, and add a line of JSON to `out` as each run ends.

    Called again with the same `out`, after any interruption, it repeats no run and no row. Cancelling this call
    leaves its runs open, so that none is lost.

    Args:
        agent: A config or a name, as for `Client.start`.
        items: `Item`s, or bare inputs, whose ids are their positions, from 1. A `Path` is a file that is read when
            its run starts. If it is unusable, the item is in the receipt's `skipped`.
        concurrency: No run starts while this many are at work. One that is paused, sleeps, or waits for a person or a
            delivery doesn't count, until 1,000 wait. One that waits for a quota does.
        own_worker: Serve the runs from this process, on a task queue of the batch's own.
        retry_failed: First retry each row that ended in an error, as `RunHandle.retry` does, and replace that row.
        retry_cut_short: Do the same with each row that `max_tool_calls` cut short, and allow it at least this many tool
            calls, and ten more model calls than that.
        labels: For every run, as for `Client.start`.
        priority: As for `Client.start`. By default a batch gives way to other runs.
        on_progress: Receives the receipt so far, before any run starts, after each row, and when a run begins or
            ceases to wait.

    Returns:
        The receipt for every row in `out`, including those from before an interruption.

    Raises:
        ConfigError: An item is invalid, `out` is in use or isn't this batch's, or runs failed for a cause that is
            no row's own, such as a missing key or spent credit. Once that is mended, the same call goes on.
        StoppedByQuotaError: A quota's money is spent. Once there is more, the same call retries the runs that it ended.
        ServerError: The Temporal server stayed unreachable, or it refused a request.
        EndstopError: A row couldn't be written.
    """
    count(concurrency, "concurrency")
    if retry_cut_short is not None:
        count(retry_cut_short, "retry_cut_short")
    if own_worker and not isinstance(agent, AgentConfig):
        raise ConfigError(f"To bring its own worker a batch needs an AgentConfig, not the name {agent!r}.")
    options: RunOptions = {"labels": labels, "priority": priority}
    new_run.from_arguments(agent, Content("A check of the agent and the options, before any item."), options)
    agent_id = identity.of_agent(agent, None if own_worker else client.task_queue)
    placed = [(place, item) for place, item in from_python(items) if not _is_file(item, Path(out))]
    with open_results(Path(out), agent_id, await parts.READING.run(partial(checked, placed, agent))) as results:
        await results.check_files()
        if own_worker:
            client = on_queue(client, ids.batch_queue(results.batch))
        batch = Batch(client, agent, results, concurrency, on_progress, options, retry_failed, retry_cut_short)
        batch.report()
        await batch.check_funds()
        async with AsyncExitStack() as stack:
            if own_worker and isinstance(agent, AgentConfig) and (width := min(concurrency, batch.to_do)):
                telemetry.configure()
                await stack.enter_async_context(Worker(client, [agent], max_concurrent_steps=max(200, 2 * width)))
            await batch.run()
        return results.receipt()


class Batch:
    """Starts the next job whenever there is a place for it.

    They go in the items' order, so after an interruption the runs that were left open are taken up first.
    """

    def __init__(
        self,
        client: Client,
        agent: AgentConfig[Any] | str,
        results: Results,
        concurrency: int,
        on_progress: Callable[[Receipt], object] | None,
        options: RunOptions,
        retry_failed: bool,
        retry_cut_short: int | None,
    ) -> None:
        self._options = options
        self._name = "The eval" if EVAL_LABEL in (options.get("labels") or {}) else "The batch"
        self._client, self._agent, self._results, self._on_progress = client, agent, results, on_progress
        self._places = Places(reader_of(client), concurrency, self.report)
        self._funds = Funds(client, self._places)
        rows = results.to_retry(failed=retry_failed, cut_short=retry_cut_short is not None)
        self._retries = Retries(client, results, self._funds, rows, retry_cut_short, self.report)
        self._items = deque(results.unfinished())
        # Those that ended as suspects, each with how many runs had been started by then.
        self._suspects: list[tuple[Attempt, int]] = []
        self._again: deque[Attempt] = deque()
        self._started = 0
        self._reading = asyncio.Lock()

    @property
    def to_do(self) -> int:
        return len(self._retries.rows) + len(self._again) + len(self._items)

    def report(self) -> None:
        if self._on_progress:
            waits = {"waiting": dict(self._places.waiting), "lacking_money": dict(self._places.lacking_money)}
            self._on_progress(self._results.receipt().model_copy(update=waits))

    async def check_funds(self) -> None:
        if self.to_do:
            await self._funds.check(self._options)
        self._stop_if_spent()

    async def run(self) -> None:
        places = self._places
        try:
            while True:
                is_stopped = len(self._suspects) >= MOST_SUSPECTS or bool(self._funds.lack)
                while self.to_do and places.has_room and not is_stopped:
                    places.start(self._next_job())
                # A batch that is stopped says why at once. Its runs that wait are taken up the next time.
                if places.is_empty or (is_stopped and not places.working):
                    break
                await places.news()
                self._retries.write_if_at_rest(places)
        finally:
            await places.close()
            self._retries.write()
        self._stop_if_spent()
        self._settle_suspects()

    def _stop_if_spent(self) -> None:
        if self._funds.lack:
            left = self._results.receipt().unfinished + self._retries.unfinished
            raise StoppedByQuotaError(f"{self._name} was stopped with {left:,} to go. {self._funds.lack}")

    def _next_job(self) -> Coroutine[Any, Any, None]:
        if self._retries.rows:
            return self._retries.retry(self._retries.rows.popleft())
        self._started += 1
        return self._do(self._again.popleft() if self._again else Attempt(self._items.popleft(), []), self._started)

    async def _do(self, attempt: Attempt, number: int) -> None:
        try:
            await self._run(attempt)
        except _UnusableError as error:
            self._results.skip(attempt.item, str(error))
            self.report()
            return
        if lack_of(attempt.result):
            return
        if is_suspect(attempt.result):
            self._suspects.append((attempt, self._started))
            return
        self._write(attempt)
        # This run began after those had failed, and it worked. If one fails so twice, the fault is its own.
        cleared = [suspect for suspect, started in self._suspects if started < number]
        self._suspects = [(suspect, started) for suspect, started in self._suspects if started >= number]
        for suspect in cleared:
            if suspect.is_retry:
                self._write(suspect)
            else:
                self._again.append(Attempt(suspect.item, suspect.results, is_retry=True))

    async def _run(self, attempt: Attempt) -> None:
        if not isinstance(past := attempt.item.input, parts.PastRun):
            return await self._run_past_suspects(attempt)
        try:
            await self._run_past_suspects(attempt)
            await rehearsing.check_original(self._client, past, attempt.result.run_id)
        except RunNotFoundError as error:
            if past.uid is None:
                raise
            raise _UnusableError(str(error)) from None

    async def _run_past_suspects(self, attempt: Attempt) -> None:
        """Make a run, or take one up. Suspects that an earlier call left are passed over."""
        while True:
            # One item's files are in memory at a time, and only until they are in the artifact store.
            async with self._reading if parts.has_paths(attempt.item.input) else nullcontext():
                run, had_ended = await self._start(attempt)
            # Untyped, so that the row holds the answer as the run recorded it.
            result, had_ended = await self._funds.result(run, had_ended=had_ended)
            attempt.results.append(result)
            if not (had_ended and is_suspect(result)):
                return

    async def _start(self, attempt: Attempt) -> tuple[RunHandle[Any], bool]:
        """The next run of an item, and whether it had ended before this call."""
        item, after = attempt.item, attempt.after
        if isinstance(past := item.input, parts.PastRun) and isinstance(self._agent, AgentConfig):
            row_id = ids.numbered_row_id(identity.of_run(self._results.batch, item), len(attempt.results) + 1)
            run = self._client.get(ids.rehearsal_id(past.run, row_id))
            had_ended = self._results.is_resumed and await has_ended(run)
            labels = self._options.get("labels") or {}
            await patiently(partial(rehearsing.start, self._client, past, self._agent, run.id, labels), PASSING)
            return run, had_ended
        if after:
            id, input = after, self._follow_up(item)
        else:
            item = await parts.READING.run(partial(_usable, item)) if parts.has_paths(item.input) else item
            id, input = identity.of_run(self._results.batch, item), item.input
        run = self._client.get(ids.numbered_row_id(id, len(attempt.results) + 1))
        had_ended = self._results.is_resumed and await has_ended(run)
        options: dict[str, Any] = {**self._options, "context": item.context, "after": after}
        await patiently(partial(self._client.start, self._agent, input, id=run.id, **options), PASSING)
        return run, had_ended

    def _follow_up(self, item: Item) -> object:
        """A named agent's worker checks even a follow-up against its `input_schema`, so it gets the object again."""
        return (isinstance(self._agent, str) and parts.objects(item.input)) or Content(GO_ON)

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
        has_begun = self._places.waiting or any(each.result.usage.total_tokens or each.after for each in left)
        if self._results.is_empty and not has_begun:
            self._results.abandon()
            raise ConfigError(f"{self._name} was stopped, and will start anew when it is run again. {cause.message}")
        unfinished = self._results.receipt().unfinished
        raise ConfigError(
            f"{self._name} was stopped with {unfinished:,} items to go. "
            f"Run it again once this is mended: {cause.message}"
        )


class _UnusableError(Exception):
    """An item's file can't be read or is of a kind that no model takes, or its past run has gone."""


def _usable(item: Item) -> Item:
    try:
        parts.check_files((item := loaded(item)).input)
    except ConfigError as error:
        raise _UnusableError(str(error)) from None
    return item


def _is_file(item: Item, out: Path) -> bool:
    """The results may be kept in the folder that the items come from."""
    path = item.input
    return isinstance(path, Path) and path.name == out.name and os.path.realpath(path) == os.path.realpath(out)
