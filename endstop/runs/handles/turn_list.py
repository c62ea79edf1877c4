"""A conversation's turns, read from its journal, so that a bad one can be found among many."""

from collections import deque
from datetime import datetime
from typing import Any

from endstop.records import events as on
from endstop.records import ids
from endstop.records.budget import Budget
from endstop.records.data import Data, clip
from endstop.records.result import AgentResult
from endstop.runs.finding.filters import NO_FAILURES
from endstop.runs.handles.handle import RunHandle

LONGEST_INPUT = 200


class TurnRow(Data):
    """A turn that has begun. Its events are those `after` one cursor, `through` another.

    `input` is the start of its message, and `steps` counts its own model calls. `result` is None while it runs.
    A turn that couldn't be set up has no `agent`, `model` or `budget`. `is_retried` says that a later turn of the
    conversation has taken up its message again.
    """

    message_id: str
    after: int
    through: int
    started_at: datetime
    ended_at: datetime | None = None
    input: str = ""
    agent: str = ""
    model: str = ""
    budget: Budget | None = None
    steps: int = 0
    result: AgentResult[Any] | None = None
    is_retried: bool = False


async def turns(run: RunHandle[Any], *, failed: bool, limit: int) -> tuple[list[TurnRow], bool]:
    """Return the latest turns, oldest first, and whether there are earlier ones. A turn's handle gives that turn."""
    rows: deque[TurnRow] = deque(maxlen=limit + 1)
    turn: dict[str, Any] = {}
    retried: set[int | None] = set()
    async for event in run.events(follow=False):
        if isinstance(event, on.TurnStarted):
            turn = {"message_id": event.id, "after": event.cursor - 1, "started_at": event.time}
            retried.add(ids.retried_turn(event.id))
        if not turn:
            continue
        turn["through"] = event.cursor
        match event:
            case on.RunStarted(agent=agent, model=model, budget=budget):
                turn |= {"input": clip(event.input, LONGEST_INPUT), "agent": agent, "model": model, "budget": budget}
            case on.ModelStarted():
                turn["steps"] = event.step
            case on.TurnEnded() if turn["message_id"] in event.ids:
                if not (failed and event.result.ending in NO_FAILURES):
                    rows.append(TurnRow(**turn, result=event.result, ended_at=event.time))
                turn = {}
    if turn and not failed:
        rows.append(TurnRow(**turn))
    marked = [row.model_copy(update={"is_retried": row.after in retried}) for row in rows]
    return marked[-limit:], len(rows) > limit
