"""Finding one's way from a run: to a conversation's turns, and to retries, forks and undos."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel

from endstop.api.access import Inspector
from endstop.api.paths import MessageId, Segment
from endstop.runs.handles.relatives import Relatives, relatives
from endstop.runs.handles.turn_list import TurnRow, turns

router = APIRouter(prefix="/runs/{id}", tags=["reading"])


class Turns(BaseModel):
    """`more` says that there are earlier ones."""

    turns: list[TurnRow]
    more: bool


@router.get("/turns")
async def get_turns(
    caller: Inspector,
    id: Segment,
    message: MessageId = None,
    failed: Annotated[bool, Query(description="Only those that ended in an error other than a cancel.")] = False,
    limit: Annotated[int, Query(ge=1, le=1_000)] = 50,
) -> Turns:
    """A conversation's latest turns, oldest first, or the one that answers `message`. A plain run has none."""
    rows, more = await turns(await caller.run(id, message), failed=failed, limit=limit)
    return Turns(turns=rows, more=more)


@router.get("/relatives")
async def get_relatives(caller: Inspector, id: Segment, message: MessageId = None) -> Relatives:
    """What a run or a turn comes from, and its retry, its forks and its undos. The forks lag by a moment."""
    return await relatives(await caller.run(id, message), caller.sees)
