"""Reading one run, and following it."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Response
from pydantic import BaseModel

from endstop.api import dialogue
from endstop.api.access import Inspector, Reader
from endstop.api.outside import View
from endstop.api.paths import MessageId, Segment
from endstop.api.streams import EventStream, closed, frame
from endstop.client import reader_of
from endstop.exceptions import ConfigError
from endstop.records import events as on
from endstop.records.effects import Effect
from endstop.records.events import Event
from endstop.records.messages import Message
from endstop.records.result import AgentResult, Pending, RunStatus
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.handles.conversation import run_or_turn
from endstop.runs.handles.diffing import Diff, diff
from endstop.runs.handles.exporting import Recording, recording_of
from endstop.runs.handles.handle import RunHandle
from endstop.runs.handles.presence import has_worker
from endstop.runs.reading.accepted import Unapplied, unapplied

router = APIRouter(prefix="/runs/{id}", tags=["reading"])

LONGEST_WAIT = 60
MOST_EVENTS = 1_000
LAST_CURSOR = 2**31

After = Annotated[int, Query(ge=0, le=LAST_CURSOR, description="The cursor of the last event that you have.")]


class Worker(BaseModel):
    is_up: bool


class Run(BaseModel):
    """`accepted` has what was sent to the run and awaits a worker. `status` and `pending` already allow for it."""

    summary: RunSummary
    status: RunStatus
    pending: list[Pending]
    accepted: tuple[Unapplied, ...] = ()
    result: AgentResult[Any] | None


class ModelRepliedWithReasoning(on.ModelReplied):
    """A `model_replied` as one who may inspect gets it, if its turn keeps `reasoning` that can be read."""

    reasoning: str = ""


class Journal(BaseModel):
    events: list[ModelRepliedWithReasoning | Event]
    more: bool


class Effects(BaseModel):
    effects: list[Effect]


class Transcript(BaseModel):
    messages: list[Message]


@router.get("", response_model=Run)
async def get_run(caller: Reader, id: Segment) -> Response:
    """Where a run stands, what it awaits from a person, and its result once it has one."""
    summary = await caller.find(id)
    status = await (run := caller.client.get(summary.id)).status()
    if status.state != "ended":
        pending = await run.pending() if status.awaiting else []
        reader = reader_of(caller.client)
        accepted = await unapplied(reader, await reader.describe(run.id))
        return caller.respond(Run(summary=summary, status=status, pending=pending, accepted=accepted, result=None))
    summary = summary if summary.ended_at else await run.summary()
    return caller.respond(Run(summary=summary, status=status, pending=[], result=await run.result()))


@router.get("/worker")
async def get_worker(caller: Reader, id: Segment) -> Worker:
    """Whether a worker is there for this run. Finding that none is can take some seconds."""
    reader = reader_of(caller.client)
    return Worker(is_up=await has_worker(reader, await reader.describe((await caller.find(id)).id)))


@router.get(
    "/result",
    response_model=AgentResult[Any],
    responses={202: {"model": RunStatus, "description": "It hasn't ended yet."}},
)
async def get_result(
    caller: Reader,
    id: Segment,
    wait: Annotated[float, Query(ge=0, le=LONGEST_WAIT, description="Seconds to wait for the end.")] = 0,
    message: MessageId = None,
) -> Response:
    """The result of a run, or of the turn that answers a conversation's `message`."""
    found = await caller.find(id)
    run = run_or_turn(caller.client.get(found.id), message)
    if wait and not found.ended_at:
        with caller.service.streams.place(caller.confinement):
            await caller.service.streams.outlast(ending := asyncio.create_task(run.result()), seconds=wait)
        if not ending.cancelled():
            return caller.respond(ending.result())
    status = await run.status()
    return caller.respond(await run.result()) if status.state == "ended" else caller.respond(status, 202)


@router.get(
    "/events",
    response_class=Response,
    responses={
        200: {"content": {EventStream.media_type: {}}, "description": "Each event's `data` is as in the journal."},
        204: {"description": "The run has ended, and has no later event."},
    },
)
async def follow_events(
    caller: Reader,
    id: Segment,
    after: After = 0,
    last_event_id: Annotated[int | None, Header(ge=0, le=LAST_CURSOR, description="It wins over `after`.")] = None,
) -> Response:
    """Follow a run to its end, or a conversation until it is closed, as server-sent events."""
    found = await caller.find(id)
    run, cursor = caller.client.get(found.id), after if last_event_id is None else last_event_id
    if found.ended_at or not found.is_readable:  # Once a stream has begun, no status can say what is wrong.
        status = await run.status()
        if status.state == "ended" and (cursor >= status.cursor or not await _has_more(caller.view, run, cursor)):
            return Response(status_code=204)  # A browser then stops reconnecting.
    return caller.stream(_frames(caller.view, run, cursor))


@router.get("/journal", response_model=Journal)
async def get_journal(
    caller: Reader, id: Segment, after: After = 0, limit: Annotated[int, Query(ge=1, le=MOST_EVENTS)] = MOST_EVENTS
) -> Response:
    """A page of the run's events so far."""
    page: list[Event] = []
    async with closed(caller.view.events((await caller.run(id)).events(after, follow=False))) as events:
        async for event in events:
            if len(page) == limit:
                return caller.respond(Journal(events=page, more=True))
            page.append(_with_reasoning(caller.view, event))
    return caller.respond(Journal(events=page, more=False))


@router.get("/effects")
async def get_effects(caller: Inspector, id: Segment, message: MessageId = None) -> Effects:
    """What a run or a turn and its sub-agents have done to the world, oldest first."""
    return Effects(effects=await (await caller.run(id, message)).effects())


@router.get("/diff")
async def get_diff(
    caller: Inspector,
    id: Segment,
    other: Annotated[str | None, Query(description="The other run's id. By default the same conversation.")] = None,
    message: MessageId = None,
    other_message: MessageId = None,
) -> Diff:
    """Where two runs or turns part, and what each then did."""
    left = await caller.run(id, message)
    if other is None and other_message is None:
        raise ConfigError("Say what to compare it with: `other`, `other_message` or both.")
    return await diff(left, await caller.run(left.id if other is None else other, other_message))


@router.get("/export")
async def get_export(caller: Inspector, id: Segment, message: MessageId = None) -> Recording:
    """An ended run or turn as the file that `endstop.testing.replay` takes."""
    return await recording_of(await caller.run(id, message))


@router.get("/transcript", response_model=Transcript)
async def get_transcript(caller: Reader, id: Segment) -> Response:
    """The conversation as the model now has it, or from the outside, what the user and the agent have said."""
    run = await caller.run(id)
    messages = await run.transcript() if caller.view.has_inside else await dialogue.messages_of(caller, run)
    return caller.respond(Transcript(messages=messages))


async def _has_more(view: View, run: RunHandle[Any], after: int) -> bool:
    """An ended run's last events may all be of its inside."""
    async with closed(view.events(run.events(after, follow=False))) as events:
        return await anext(events, None) is not None


async def _frames(view: View, run: RunHandle[Any], after: int) -> AsyncGenerator[str, None]:
    async with closed(view.events(run.events(after))) as events:
        async for event in events:
            # Live text isn't in the journal, so it has no id. Its `offset` places it.
            id = None if isinstance(event, on.Live) else event.cursor
            yield frame(view.json(_with_reasoning(view, event)), event=event.type, id=id)


def _with_reasoning(view: View, event: Event) -> Event:
    """The turn has it only in its provider's own format, which no client should have to know."""
    if view.has_inside and isinstance(event, on.ModelReplied) and (reasoning := event.turn.reasoning):
        return ModelRepliedWithReasoning(**dict(event), reasoning=reasoning)
    return event
