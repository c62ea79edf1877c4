"""A conversation's turns, read from its journal, so that a bad one can be found among many."""

from collections import deque
from datetime import datetime
from typing import Any

from endstop.records import events as on
from endstop.records.budget import Budget
from endstop.records.data import Data, clip
from endstop.records.result import AgentResult
from endstop.runs.finding.filters import NO_FAILURES
from endstop.runs.handles.handle import RunHandle

LONGEST_INPUT = 200


class TurnRow(Data):
    """A turn that has begun. Its events are those `after` one cursor, `through` another.

    `input` is the start of its message, and `steps` counts its own model calls. `result` is None while it runs.
    A turn that couldn't be set up has no `agent`, `model` or `budget`.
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


async def turns(run: RunHandle[Any], *, failed: bool, limit: int) -> tuple[list[TurnRow], bool]:
    """Return the latest turns, oldest first, and whether there are earlier ones. A turn's handle gives that turn."""
    rows: deque[TurnRow] = deque(maxlen=limit + 1)
    turn: dict[str, Any] = {}
    async for event in run.events(follow=False):
        if isinstance(event, on.TurnStarted):
            turn = {"message_id": event.id, "after": event.cursor - 1, "started_at": event.time}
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
    return list(rows)[-limit:], len(rows) > limit
