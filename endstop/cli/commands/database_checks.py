"""What `endstop doctor` says of the database. It changes nothing in it, not even an old schema."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Literal

import sqlalchemy as sql
from sqlalchemy import Connection
from temporalio.client import Client
from temporalio.service import RPCError

from endstop.cli.display.lines import plural
from endstop.database import Database, engines, schema, tables, urls
from endstop.exceptions import EndstopError
from endstop.runs.archiving import writing
from endstop.runs.finding import summaries
from endstop.runs.finding.summaries import ListedRun
from endstop.threads import LOADING
from endstop.workflows.wire import WORKFLOW

# A check's name, its status and its message.
Finding = tuple[str, Literal["ok", "warning", "broken"], str]

RECENT_RUNS = 100
MOST_NAMED = 3
USUAL_LAG = timedelta(minutes=1)


async def findings(client: Client, database: Database | None) -> AsyncIterator[Finding]:
    try:
        listing = client.list_workflows(f"WorkflowType = '{WORKFLOW}'", limit=RECENT_RUNS, page_size=RECENT_RUNS)
        recent = [await summaries.read(each) async for each in listing]
    except RPCError as error:
        recent = []
        yield "recent_runs", "warning", f"Can't look at which database they have: {error.message}"
    if not database:
        yield "database", "warning", _without_one(recent)
        return
    try:
        version = await LOADING.run(partial(engines.transact, database.url, schema.version_of, writes=False))
        if version is None or version in schema.VERSIONS[:-1]:
            state = f"has version {version} of the schema" if version else "is empty"
            yield "database", "warning", f"{database.name} {state}. Its first use brings it up to date."
            return
        await database.check()
        yield "database", "ok", f"{database.name}, with version {version} of the schema, is this namespace's."
        for finding in (*_of_recent_runs(database, recent), *await database.read(partial(_lag, database, recent))):
            yield finding
    except EndstopError as error:
        yield "database", "broken", str(error)


def _without_one(recent: list[ListedRun]) -> str:
    if kept := [each for each in recent if each.entry.database]:
        return f"This process has none, but these runs' workers do: {_named(kept)}. Set {urls.VARIABLE} as they do."
    return (
        "There is none, so runs go at Temporal's retention, no ledger is kept and no notification is sent. "
        f"Set {urls.VARIABLE} to {urls.FORMS}."
    )


def _of_recent_runs(database: Database, recent: list[ListedRun]) -> list[Finding]:
    sentences = []
    if others := [each for each in recent if each.entry.is_of_another_database(database.id)]:
        sentences.append(f"These are kept in another database: {_named(others)}.")
    # Until it has ended, a run may not have told which database it has.
    ended = [each for each in recent if each.run.is_readable and each.entry.state == "ended"]
    if without := [each for each in ended if not each.entry.database]:
        sentences.append(f"These ran on a worker with no database, or of an earlier release: {_named(without)}.")
    message = " ".join([*sentences, f"Give every worker the same {urls.VARIABLE}."])
    return [("recent_runs", "warning", message)] if sentences else []


def _lag(database: Database, recent: list[ListedRun], connection: Connection) -> list[Finding]:
    """The backlog has what the workers know to be missing. With none up, only the recent runs show that."""
    backlog, now = tables.backlog.c, datetime.now(UTC)
    waiting = sql.select(sql.func.count(), sql.func.min(backlog.happened_at)).where(backlog.tries == 0)
    count, oldest = connection.execute(waiting).one()
    ours = [each for each in recent if not each.entry.is_of_another_database(database.id)]
    ended = {each.execution.run_id: each.run.ended_at for each in ours if each.run.ended_at}
    noted = connection.scalars(sql.select(backlog.execution).where(backlog.execution.in_(ended)))
    known = {*noted, *writing.kept(connection, ended), *writing.erased_among(connection, ended)}
    missing = [ended_at for execution, ended_at in ended.items() if execution not in known]
    lag = now - min([*missing, oldest or now])
    found: list[Finding] = [("database_lag", "ok", "It has all that happened over a minute ago.")]
    if lag > USUAL_LAG:
        message = (
            f"It lacks at least {plural(count + len(missing), 'run')}, the oldest from {lag.total_seconds():,.0f} s "
            "ago. Any worker that has this database takes them in, as long as Temporal keeps them."
        )
        found = [("database_lag", "warning", message)]
    if failing := connection.scalar(sql.select(sql.func.count()).where(backlog.tries > 0)):
        worst = sql.select(backlog.run_id, backlog.tries, backlog.fault).where(backlog.tries > 0)
        rows = connection.execute(worst.order_by(backlog.happened_at).limit(MOST_NAMED))
        reasons = " ".join(f"{id}, tried {plural(tries, 'time')}: {fault.rstrip('.')}." for id, tries, fault in rows)
        found.append(("archive", "broken", f"{plural(failing, 'run')} can't be archived. {reasons}"))
    return found


def _named(runs: list[ListedRun]) -> str:
    ids = list(dict.fromkeys(each.run.id for each in runs))
    return ", ".join(ids[:MOST_NAMED]) + (f" and {len(ids) - MOST_NAMED} more" if len(ids) > MOST_NAMED else "")
