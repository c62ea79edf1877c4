"""Giving the failed rows of a results file a second chance."""

import logging
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from endstop.batch.places import Places
from endstop.batch.results import Results, Row
from endstop.client import Client
from endstop.exceptions import ControlError, RunNotFoundError
from endstop.records.result import AgentResult
from endstop.runs.reading.patience import PASSING, patiently

log = logging.getLogger("endstop")


class Retries:
    """A row stands until its retry has ended. A retry has a fixed id, so one that isn't written down is found again.

    Replacing a row rewrites the file, so that is put off while other retries are at work.
    """

    def __init__(self, client: Client, results: Results, rows: list[Row], report: Callable[[], object]) -> None:
        self.rows = deque(rows)
        self._client, self._results, self._report = client, results, report
        self._open: set[str] = set()
        self._ended: dict[str, AgentResult[Any]] = {}

    async def retry(self, row: Row, places: Places) -> None:
        try:
            again = await patiently(partial(self._client.get(row.run_id).retry), PASSING)
        except (RunNotFoundError, ControlError) as error:  # A new start would repeat whatever its tools did.
            log.warning("The item %r can't be retried, and keeps its row. %s", row.id, error)
            return
        self._open.add(again.id)
        result = await places.result(again)
        self._open.remove(again.id)
        self._ended[row.id] = result.model_copy(update={"usage": row.usage + result.usage})

    def write_if_at_rest(self, places: Places) -> None:
        if not self.rows and self._open <= places.waiting.keys():
            self.write()

    def write(self) -> None:
        if ended := self._ended:
            self._ended = {}
            self._results.replace(ended)
            self._report()
