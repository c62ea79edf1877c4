"""Giving a second chance to the rows of a results file that failed or were cut short."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from endstop.batch.funds import Funds, has_ended, lack_of, with_earlier_tries
from endstop.batch.places import Places
from endstop.batch.results import Results, Row
from endstop.client import Client
from endstop.exceptions import ControlError, RunNotFoundError
from endstop.records import ids
from endstop.records.result import AgentResult
from endstop.runs.handles.handle import RunHandle
from endstop.runs.reading.patience import PASSING, patiently

log = logging.getLogger("endstop")

# Each tool call may take a model call of its own. These are for the answer, and for tries that go wrong.
SPARE_LLM_CALLS = 10


class Retries:
    """A row stands until its retry has ended. A retry has a fixed id, so one that isn't written down is found again.

    Replacing a row rewrites the file, so that is put off while other retries are at work.
    """

    def __init__(
        self,
        client: Client,
        results: Results,
        funds: Funds,
        rows: list[Row],
        tool_calls: int | None,
        report: Callable[[], object],
    ) -> None:
        self.rows, self._tool_calls = deque(rows), tool_calls
        self.unfinished = len(rows)
        self._client, self._results, self._funds, self._report = client, results, funds, report
        self._open: set[str] = set()
        self._ended: dict[str, AgentResult[Any]] = {}

    async def retry(self, row: Row) -> None:
        had_ended = await has_ended(self._client.get(ids.retry_id(row.run_id)))
        try:
            again = await patiently(partial(self._start, row), PASSING)
        except (RunNotFoundError, ControlError) as error:  # A new start would repeat whatever its tools did.
            log.warning("The item %r can't be retried, and keeps its row. %s", row.id, error)
            self.unfinished -= 1
            return
        self._open.add(again.id)
        result, _ = await self._funds.result(again, had_ended=had_ended)
        self._open.remove(again.id)
        if not lack_of(result):
            self.unfinished -= 1
            self._ended[row.id] = result.model_copy(update={"usage": row.usage + result.usage})

    async def _start(self, row: Row) -> RunHandle[Any]:
        run = self._client.get(row.run_id)
        if not (row.cut_short and self._tool_calls and (own := (await run.status()).budget)):
            return await run.retry()
        tool_calls = max(own.max_tool_calls, self._tool_calls)
        llm_calls = max(own.max_llm_calls, self._tool_calls + SPARE_LLM_CALLS)
        return await run.retry(budget=replace(own, max_tool_calls=tool_calls, max_llm_calls=llm_calls))

    def write_if_at_rest(self, places: Places) -> None:
        if (
            not self.rows
            and self._ended
            and self._open <= {id for each in places.waiting for id in with_earlier_tries(each)}
        ):
            self.write()

    def write(self) -> None:
        if ended := self._ended:
            self._ended = {}
            self._results.replace(ended)
            self._report()
