"""`cases_from_runs`: which past runs and turns are real traffic."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import aclosing
from datetime import datetime
from typing import Any

from endstop.agent.config import AgentConfig
from endstop.batch import rehearsing
from endstop.batch.parts import PastRun
from endstop.client import Client, reader_of
from endstop.evals import candidates
from endstop.evals.cases import Case
from endstop.exceptions import CodecError, ConfigError, ControlError, RunNotFoundError
from endstop.records import ids
from endstop.records.budget import count
from endstop.records.labels import EVAL_LABEL
from endstop.runs.finding import filters
from endstop.runs.reading.past import Outline, Past
from endstop.runs.reading.reader import ForeignWorkflowError, ReplayError

log = logging.getLogger("endstop")

AT_ONCE = 8


async def cases_from_runs(
    client: Client,
    *,
    agent: AgentConfig[Any] | str | None = None,
    labels: Mapping[str, str] | None = None,
    since: datetime | None = None,
    until: datetime | None = None,
    limit: int = 100,
) -> list[Case]:
    """Return a case for each of the latest runs and conversations' turns to have ended, the newest first.

    Sub-agents, undos, retries, forks and an eval's own runs are left out, and so is whatever ended before its first
    model call. With a database, archived ones are picked too. With none, only those that Temporal still keeps are.

    Args:
        agent: Only those that began with the agent of this name, whichever they were then handed to.
        labels: Only those that have all of these. A turn has its conversation's.
        since: Only those that ended at or after this.
        until: Only those that ended before this.

    Raises:
        ConfigError: An argument is malformed.
        CodecError: One of them is encrypted, and this client lacks its codec or its key.
        DatabaseError: The database can't be reached.
        ServerError: The Temporal server can't be reached, or it refused a request.
    """
    name = agent.name if isinstance(agent, AgentConfig) else agent
    wanted = filters.Filter(filters.only(name), labels=labels, since=since, until=until)
    count(limit, "limit")
    cases: dict[str, Case] = {}
    waiting: list[PastRun] = []

    async def look_at_those_waiting() -> None:
        found = await asyncio.gather(*(_case(client, each) for each in waiting))
        cases.update((case.id, case) for case in found if case)
        waiting.clear()

    async with aclosing(candidates.latest(client, wanted)) as ended:
        async for each in ended:
            waiting.append(PastRun(run=each.run_id, step=1, message_id=each.message_id))
            if len(waiting) >= min(AT_ONCE, limit - len(cases)):
                await look_at_those_waiting()
            if len(cases) == limit:
                break
    await look_at_those_waiting()
    return list(cases.values())


async def _case(client: Client, past: PastRun) -> Case | None:
    try:
        if not _is_traffic(outline := await rehearsing.outline(client, past)):
            return None
        if not await _has_model_call(client, outline):
            return None
    except (ControlError, RunNotFoundError, ForeignWorkflowError):  # It can't be forked, or has gone meanwhile.
        return None
    except ReplayError as error:
        log.warning("Run %r is left out of the cases. %s", past.run, error)
        return None
    # A message that joined another's turn is rehearsed with that one.
    message_id = outline.turn.message_id if outline.turn else None
    id = past.run if message_id is None else f"{past.run}#{message_id}"
    return Case(id=id, run=past.run, message_id=message_id, run_uid=outline.run.uid)


async def _has_model_call(client: Client, outline: Outline) -> bool:
    try:
        await Past(reader_of(client)).moment(outline, 1)
    except CodecError:
        raise
    except ConfigError:
        return False
    return True


def _is_traffic(outline: Outline) -> bool:
    if outline.request.rehearses or EVAL_LABEL in outline.request.labels or not outline.result:
        return False
    if outline.turn:
        return ids.retried_turn(outline.turn.message_id) is None
    return outline.request.kind in ("run", "follow_up")
