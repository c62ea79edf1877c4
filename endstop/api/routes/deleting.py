"""Deleting a run."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from endstop.api.access import Caller, may
from endstop.api.paths import Segment
from endstop.client import deleter_of
from endstop.runs.deleting.deleter import SAME_ID
from endstop.runs.deleting.stored_files import KEPT

router = APIRouter(tags=["controls"])

MAYBE_KEPT = "A file that other runs use too stays in the artifact store."


class Deleted(BaseModel):
    """A `Deletion`. For a caller that sees only some runs, `files` is null.

    One that sees only the outside is told of the run itself, and `memories` is null too.
    """

    runs: list[str]
    files: int | None
    memories: int | None
    skipped: list[str]
    remains: list[str]


@router.delete("/runs/{id}")
async def delete_run(
    caller: Annotated[Caller, may("delete")],
    id: Segment,
    force: Annotated[bool, Query(description="Terminate what is in flight, which is otherwise refused.")] = False,
) -> Deleted:
    """Delete a run or a conversation, with its sub-agents, files and memory."""
    run = await caller.find(id)
    # By now the id may name another run than the one that the caller was found to see.
    deleted = Deleted(**dict(await deleter_of(caller.client, force=force).by_id(run.id, run.labels)))
    if not caller.view.has_inside:
        return Deleted(runs=[run.id], files=None, memories=None, skipped=[], remains=[MAYBE_KEPT])
    if caller.confinement:  # What was kept would tell it that someone else has sent the same file, or used the id.
        deleted.files = None
        deleted.remains = [MAYBE_KEPT, *(each for each in deleted.remains if not each.startswith((KEPT, SAME_ID)))]
    return deleted
