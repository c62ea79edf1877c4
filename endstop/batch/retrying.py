"""Giving the failed rows of a results file a second chance."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

from endstop.batch.results import Results, Row
from endstop.client import Client
from endstop.exceptions import ControlError, RunNotFoundError
from endstop.records.result import AgentResult
from endstop.runs.reading.patience import PASSING, patiently

log = logging.getLogger("endstop")


async def retry_rows(client: Client, results: Results, concurrency: int, report: Callable[[], object]) -> None:
    """A row stands until its retry has ended. A retry has a fixed id, so one that isn't written down is found again."""
    rows, ended = iter(results.failed), dict[str, AgentResult[Any]]()

    async def retry(row: Row) -> None:
        try:
            again = await patiently(partial(client.get(row.run_id).retry), PASSING)
        except (RunNotFoundError, ControlError) as error:  # A new start would repeat whatever its tools did.
            log.warning("The item %r can't be retried, and keeps its row. %s", row.id, error)
            return
        result = await again.result()
        ended[row.id] = result.model_copy(update={"usage": row.usage + result.usage})

    async def lane() -> None:
        for row in rows:
            await retry(row)

    lanes = [asyncio.create_task(lane()) for _ in range(concurrency)]
    try:
        await asyncio.gather(*lanes)
    finally:
        for each in lanes:
            each.cancel()
        if ended:
            results.replace(ended)
            report()
