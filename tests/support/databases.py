"""Looking at a database from a test or a benchmark."""

import asyncio
import re
from pathlib import Path

import sqlalchemy as sql
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client as Temporal
from temporalio.service import RPCError, RPCStatusCode

from endstop import Client, EndstopError
from endstop.client import reader_of
from endstop.database import tables
from endstop.runs.handles.handle import outline_of, past_of
from endstop.runs.reading.mismatches import MismatchWatch
from endstop.testing.namespaces import new_namespace as new_namespace
from tests.support.runs import histories, journal


async def rows(client, query):
    """`query` is a table, or a statement."""
    statement = sql.select(query) if isinstance(query, sql.Table) else query
    return await reader_of(client).database.read(lambda connection: connection.execute(statement).all())


async def eventually(look):
    """What `look` gives, once that is true. A database can't be asked to say when it has changed."""
    async with asyncio.timeout(90):
        while not (found := await look()):
            await asyncio.sleep(0.05)
    return found


async def archived(client, *run_ids):
    """Wait until the archive has the whole of these ended runs."""
    wanted = {history.run_id for id in run_ids for history in await histories(client, id)}
    wanted |= {(await client.temporal.get_workflow_handle(id).describe()).run_id for id in run_ids}
    columns = tables.executions.c
    query = sql.select(columns.id).where(columns.run_id.in_(run_ids), columns.snapshot.is_not(None))

    async def is_all_there():
        return wanted <= {row.id for row in await rows(client, query)}

    await eventually(is_all_there)


async def outlive_retention(client, *run_ids):
    """Wait until these ended runs are archived, and then delete their histories as their retention would."""
    await archived(client, *run_ids)
    await delete_histories(client, *run_ids)


async def delete_histories(client, *run_ids):
    temporal, executions = client.temporal, []
    for id in run_ids:
        executions += [WorkflowExecution(workflow_id=id, run_id=each.run_id) for each in await histories(client, id)]
    for each in executions:
        request = DeleteWorkflowExecutionRequest(namespace=temporal.namespace, workflow_execution=each)
        await temporal.workflow_service.delete_workflow_execution(request, retry=True)

    async def are_gone():
        for each in executions:
            try:
                await temporal.get_workflow_handle(each.workflow_id, run_id=each.run_id).describe()
                return False
            except RPCError as error:
                assert error.status == RPCStatusCode.NOT_FOUND
        return True

    await eventually(are_gone)
    reader_of(client).forget(each.run_id for each in executions)


def dump(url, postgres):
    """All that a backup would hold. Of SQLite that is its files, and PostgreSQL's bytes are taken out of their hex."""
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        return b"".join(file.read_bytes() for file in path.parent.glob(f"{path.name}*"))
    return re.sub(rb"\\\\x((?:[0-9a-f]{2})+)", lambda found: bytes.fromhex(found[1].decode()), postgres.dump(url))


def without_database(client):
    """A client that has only Temporal's histories to read."""
    plain = Client(Temporal(**client.temporal.config()), task_queue=client.task_queue, artifacts=client.artifacts)
    reader_of(plain).database = None
    reader_of(plain).mismatches = MismatchWatch(reader_of(client).database)
    return plain


async def all_that_is_read(run):
    """Of an ended run or turn. An error counts as what was read, since a whole conversation can't be forked."""
    past, outline = past_of(run), await outline_of(run)
    found = {
        "result": await run.result(),
        "status": await run.status(),
        "summary": (await run.summary()).model_copy(update={"failed_turns": None}),  # No history tells of these.
        "events": await journal(run),
        "transcript": await run.transcript(),
        "pending": await run.pending(),
        "effects": await run.effects(),
        "outline": outline,
    }
    for step in range(1, 1 + (0 if outline.is_conversation and not outline.turn else outline.steps)):
        try:
            found[f"step {step}"] = await past.moment(outline, step)
        except EndstopError as error:
            found[f"step {step}"] = type(error)
    return found
