"""The runs that Temporal lists: open ones by their start, and then closed ones by their end, the latest first.

Temporal lists executions. One that continues as new moves to the top, where a scan that is under way has already been.
So an execution that has only just continued is listed too, and stands in for its run.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from temporalio.client import Client
from temporalio.client import WorkflowExecutionStatus as Status

from endstop.exceptions import RunNotFoundError
from endstop.runs.finding import scans, summaries
from endstop.runs.finding.filters import Filter
from endstop.runs.finding.summaries import ListedRun
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import translated

# By so much, Temporal's listing may lag behind its runs, or its clock differ from ours, with no run missed or doubled.
LAG = timedelta(seconds=10)


class Page(NamedTuple):
    """The wanted rows of one page. `reached` is when its last execution closed, or None if that one is open."""

    rows: list[ListedRun]
    reached: datetime | None


async def find(client: Client, wanted: Filter) -> AsyncGenerator[list[ListedRun]]:
    """Yield each wanted run once, a page at a time. It takes no database, and so knows nothing of turns."""
    seen: set[str] = set()
    async with aclosing(pages(client, replace(wanted, continued_since=horizon()))) as found:
        async for page in found:
            new: dict[str, ListedRun] = {}
            for each in page.rows:
                if each.run.id not in seen:
                    new.setdefault(each.run.id, each)
            seen.update(new)
            yield list(new.values())


def horizon() -> datetime:
    """The time before which the listing is taken to have all that has happened."""
    return datetime.now(UTC) - LAG


async def pages(client: Client, wanted: Filter) -> AsyncGenerator[Page]:
    """A run may come twice: once open and once closed, or once for each of its executions."""
    whose = Filter(wanted.agents, labels=wanted.labels, top_level=wanted.top_level, id_prefix=wanted.id_prefix)
    since, unknown = wanted.continued_since, set[str]()
    successors: dict[str, ListedRun] = {}

    async def as_it_is_now(continued: ListedRun) -> ListedRun | None:
        id = continued.run.id
        with suppress(RunNotFoundError), translated(id):
            now = successors.get(id) or await summaries.read(await patiently(client.get_workflow_handle(id).describe))
            return now._replace(execution=continued.execution)
        return None

    async with aclosing(scans.shared(client, wanted)) as scan:
        async for listed in scan:
            unknown.update(each.run.id for each in listed if _is_unknown(each) and not wanted.takes(each.run))
            own = [each for each in listed if whose.takes(each.run)]
            rows = [each for each in own if each.execution.status != Status.CONTINUED_AS_NEW]
            if since:
                successors |= {each.run.id: each for each in rows if each.run.started_at >= since}
                continued = [each for each in own if _has_continued(each, since)]
                rows += filter(None, await asyncio.gather(*map(as_it_is_now, continued)))
            yield Page([each for each in rows if wanted.takes(each.run)], closed_at(listed[-1]) if listed else None)
    if unknown:
        scans.log.warning(
            "Encrypted runs that can't be matched without their codec: %d. Set ENDSTOP_CODEC.", len(unknown)
        )


def closed_at(listed: ListedRun) -> datetime | None:
    return None if summaries.is_open(listed.execution) else listed.execution.close_time


def _has_continued(listed: ListedRun, since: datetime) -> bool:
    return listed.execution.status == Status.CONTINUED_AS_NEW and (closed_at(listed) or since) > since


def _is_unknown(found: ListedRun) -> bool:
    return not (found.run.is_readable or summaries.label_terms(found.execution))
