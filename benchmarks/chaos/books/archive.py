"""Reading every run and turn, before and after its history is deleted, and looking through a dump."""

import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from temporalio.api.common.v1 import WorkflowExecution as Execution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowExecution
from temporalio.service import RPCError, RPCStatusCode

from benchmarks.chaos.books.families import FAMILY, IN_TEXT, is_encrypted
from endstop import Client, EndstopError
from endstop.client import reader_of
from endstop.records.events import TurnEnded
from tests.support.databases import all_that_is_read

T = TypeVar("T")

AT_ONCE = 8
# An id at the start of a column.
IN_COLUMN = re.compile(rf"[\t\n]({FAMILY})[\t/]")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[object]]) -> None:
    waiting = iter(items)

    async def lane() -> None:
        for item in waiting:
            await work(item)

    await asyncio.gather(*(lane() for _ in range(AT_ONCE)))


async def read_all(client: Client, ids: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A run that can't be read has only a `fault`."""
    found: dict[str, dict[str, Any]] = {}

    async def read(id: str) -> None:
        try:
            found[id] = await all_that_is_read(client.get(id))
            for event in found[id]["events"]:
                if isinstance(event, TurnEnded):
                    turn = client.conversation(id, found[id]["summary"].agent).turn(event.ids[0])
                    found[id][f"turn {event.ids[0]}"] = await all_that_is_read(turn)
        except EndstopError as error:
            found[id] = {"fault": repr(error)}

    await for_each(ids, read)
    return found


async def delete_histories(client: Client, executions: Sequence[WorkflowExecution]) -> None:
    """As retention would. It returns once the server has none of them, and this process remembers none."""
    temporal = client.temporal

    async def delete(each: WorkflowExecution) -> None:
        which = Execution(workflow_id=each.id, run_id=each.run_id)
        request = DeleteWorkflowExecutionRequest(namespace=temporal.namespace, workflow_execution=which)
        await temporal.workflow_service.delete_workflow_execution(request, retry=True)

    async def wait_until_gone(each: WorkflowExecution) -> None:
        try:
            while await temporal.get_workflow_handle(each.id, run_id=each.run_id).describe():
                await asyncio.sleep(0.5)
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise

    await for_each(executions, delete)
    await for_each(executions, wait_until_gone)
    reader_of(client).forget(each.run_id for each in executions)


def difference(before: Any, after: Any) -> str:
    """The first, for two things that aren't equal."""
    if isinstance(before, dict) and isinstance(after, dict):
        part = next(name for name in (*after, *before) if before.get(name) != after.get(name))
        return f"{part}: {difference(before.get(part), after.get(part))}"
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        return difference(*next(pair for pair in zip(before, after, strict=True) if pair[0] != pair[1]))
    return f"{before!r:.600} became {after!r:.600}"


def check_dump(
    dump: bytes, families: Collection[str], deleted: Collection[str], counts: Counter[str]
) -> Iterator[tuple[str, str, str]]:
    text = dump.decode("latin-1")
    with_text, with_id = set(IN_TEXT.findall(text)), set(IN_COLUMN.findall(text))
    for family in families:
        if family in deleted:
            counts["deleted"] += 1
            if family in with_text | with_id:
                yield "deleted", family, f"The dump has its {'text' if family in with_text else 'id'}."
        elif is_encrypted(family):
            counts["encrypted"] += 1
            if family in with_text:
                yield "sealed", family, "The dump has its text."
        else:
            counts["plain"] += 1
            if family not in with_text & with_id:
                yield "sealed", family, "It is neither encrypted nor deleted, so the search should have found it."
