"""Starting runs: new ones, a conversation's turns, retries and forks."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import BaseModel

from endstop.api.access import Caller, Starter, may
from endstop.api.bodies import Fork, NewMessage, NewRun, Retry, parts_of
from endstop.api.paths import MessageId, Segment
from endstop.client import launcher_of
from endstop.files.content import joined
from endstop.runs.handles.conversation import TurnHandle
from endstop.runs.starting import retry_fork
from endstop.runs.starting.launcher import prepare

router = APIRouter(tags=["starting"])

# The new run acts with the context of the old one, which may be another's.
Restarter = Annotated[Caller, may("start", "control")]
# A fork is made at a step, and is by default a rehearsal. Both are of a run's inside.
Forker = Annotated[Caller, may("start", "control", "inspect")]


class Started(BaseModel):
    id: str


class Retried(Started):
    """If the retry is a turn of an open conversation, `id` is the conversation's, and `message` names the turn."""

    message: str | None = None


class Sent(BaseModel):
    """`id` is the message's, and `run_id` the conversation's."""

    id: str
    run_id: str


@router.post("/runs", status_code=202)
async def start_run(caller: Starter, body: NewRun) -> Started:
    """Start a run. The same `id` again finds the same run."""
    options = caller.options(body.agent, body)
    caller.refuse_if_confined(variant=body.variant)
    if body.after is not None:
        caller.require("read")
        if body.allowed_tools is not None and caller.principal.is_confined:
            caller.require("control")  # It would replace the allowlist that someone else gave the earlier run.
        options["after"] = (await caller.find(body.after)).id
    if body.id is not None:
        options["id"] = await caller.claim(body.id)
    new = await prepare(body.agent, joined(await parts_of(body.input)), options)
    if body.variant:  # `Client.start` takes a variant only as a config, and the server has none.
        new = retry_fork.with_changes(new, **dict(body.variant))
    await launcher_of(caller.client).begin(new)
    return Started(id=new.id)


@router.post("/conversations/{id}/messages", status_code=202)
async def send_message(caller: Starter, id: Segment, body: NewMessage) -> Sent:
    """Send a message, which begins the conversation if it is the first. The same message `id` again is not sent."""
    options = caller.options(body.agent, body)
    options["close_after"] = caller.service.idle_limit(body.close_after)
    conversation = caller.client.conversation(await caller.claim(id), body.agent, **options)
    turn = await conversation.send(await parts_of(body.input), id=body.id, when_busy=body.when_busy)
    return Sent(id=turn.message_id, run_id=turn.id)


@router.post("/runs/{id}/retry", status_code=202, response_model_exclude_none=True)
async def retry(caller: Restarter, id: Segment, message: MessageId = None, body: Retry | None = None) -> Retried:
    """Go on from where a run or a turn ended in an error. Asking twice gives one retry."""
    body = body or Retry()
    caller.refuse_if_confined(model=body.model, budget=body.budget)
    again = await (await caller.run(id, message)).retry(model=body.model, budget=body.budget)
    return Retried(id=again.id, message=again.message_id if isinstance(again, TurnHandle) else None)


@router.post("/runs/{id}/fork", status_code=202)
async def fork(caller: Forker, id: Segment, message: MessageId = None, body: Fork | None = None) -> Started:
    """Make model call `step` anew, in a new run. Without `live_tools` it is a rehearsal, which has no effects."""
    body = body or Fork()
    caller.refuse_if_confined(model=body.model, instructions=body.instructions, budget=body.budget)
    run = await caller.run(id, message)
    new_id = None if body.id is None else await caller.claim(body.id)
    return Started(id=(await run.fork(**dict(body.model_copy(update={"id": new_id})))).id)
