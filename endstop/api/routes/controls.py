"""Controlling a run, and deciding what it asks."""

from contextlib import suppress
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel

from endstop.api.access import Anyone, Caller, Controller, Decider
from endstop.api.bodies import Answer, Approval, Body, Delivery, Denial, Steering, Undo, parts_of
from endstop.api.errors import RefusedError
from endstop.api.outside import is_users
from endstop.api.paths import MessageId, Segment
from endstop.client import reader_of
from endstop.exceptions import ConfigError, ControlError, RunNotFoundError
from endstop.records import ids, signals
from endstop.runs.finding import summaries
from endstop.runs.handles.conversation import run_or_turn
from endstop.runs.handles.deciding_once import Decision
from endstop.runs.handles.handle import outline_of, start_undo

router = APIRouter(prefix="/runs/{id}", tags=["controls"])


class Accepted(BaseModel):
    """`id` is that of the run."""

    id: str


class Undoing(Accepted):
    """`undo_id` is that of the run that does the undoing. It has a result once that is over."""

    undo_id: str


class Decided(Accepted):
    """`is_settled` is false if edited arguments have yet to be validated, because no worker is up."""

    is_settled: bool = True


@router.post("/steer", status_code=202)
async def steer(caller: Controller, id: Segment, body: Steering) -> Accepted:
    """Add a message before the run's next model call."""
    run = await caller.run(id)
    if caller.principal.is_confined:
        listed = await summaries.read((await reader_of(caller.client).describe(run.id)).description)
        if listed.entry.billed_as is not None:  # It would do the caller's work at the eval's cost.
            raise RefusedError(403, "A confined caller can't steer an eval's rehearsal.")
    parts = await parts_of(body.text or "" if body.input is None else body.input)
    if not any(str(part).strip() for part in parts):
        raise ConfigError("The message is empty.")
    await run.steer(parts, id=body.id)
    return Accepted(id=run.id)


@router.post("/pause", status_code=202)
async def pause(caller: Controller, id: Segment, body: Body | None = None) -> Accepted:
    """Start no further step."""
    await (run := await caller.run(id)).pause()
    return Accepted(id=run.id)


@router.post("/resume", status_code=202)
async def resume(caller: Controller, id: Segment, body: Body | None = None) -> Accepted:
    """Let a paused run go on."""
    await (run := await caller.run(id)).resume()
    return Accepted(id=run.id)


@router.post("/cancel", status_code=202)
async def cancel(caller: Anyone, id: Segment, message: MessageId = None, body: Body | None = None) -> Accepted:
    """End the run as `cancelled`, or a conversation's running turn. What has ended stays as it is.

    With `message`, only that message's turn ends, or the message is withdrawn, so the request is safe to send again.
    """
    caller.require_unless_user("control")
    if not is_users(run := await caller.find(id)):
        caller.require("control")
    if message is not None and run.kind != "conversation":
        raise ControlError(f"Run {id!r} isn't a conversation, so it has no message to name.")
    await run_or_turn(caller.client.get(run.id), message).cancel()
    return Accepted(id=run.id)


@router.post("/close", status_code=202)
async def close(caller: Controller, id: Segment, body: Body | None = None) -> Accepted:
    """Have a conversation take no more messages. Those that it has accepted are still answered."""
    if (run := await caller.find(id)).kind != "conversation":
        raise ControlError(f"Run {id!r} isn't a conversation. Cancel it instead.")
    await caller.client.conversation(run.id, run.agent).close()
    return Accepted(id=run.id)


@router.post("/undo", status_code=202)
async def undo(caller: Controller, id: Segment, message: MessageId = None, body: Undo | None = None) -> Undoing:
    """Begin to undo the effects of an ended run or turn. Asking again goes on with what was left."""
    run, body = await caller.run(id, message), body or Undo()
    if body.attempt:
        with suppress(RunNotFoundError):
            meant = await caller.find(ids.undo_id(run.id, (await outline_of(run)).after, body.attempt))
            if meant.kind == "undo":
                return Undoing(id=run.id, undo_id=meant.id)
    return Undoing(id=run.id, undo_id=await start_undo(run, retry_failed=body.retry_failed))


@router.post("/deliver", status_code=202)
async def deliver(caller: Controller, id: Segment, body: Delivery) -> Accepted:
    """Give the call that waits for `key` its result."""
    await (run := await caller.run(id)).deliver(body.key, body.payload)
    return Accepted(id=run.id)


@router.post("/approve", status_code=202)
async def approve(caller: Decider, id: Segment, body: Approval) -> Decided:
    """Let a call run, with `arguments` in place of its own if they are given. For a budget, they are the new limits."""
    return await _settle(caller, id, signals.Approval, body, arguments=body.arguments)


@router.post("/deny", status_code=202)
async def deny(caller: Anyone, id: Segment, body: Denial) -> Decided:
    """Refuse a call, a question or an answer. The model is told the reason."""
    return await _settle(caller, id, signals.Denial, body, reason=body.reason)


@router.post("/answer", status_code=202)
async def answer(caller: Anyone, id: Segment, body: Answer) -> Decided:
    """Answer a question that the model asked."""
    return await _settle(caller, id, signals.Answer, body, text=body.text)


async def _settle(
    caller: Caller, id: str, kind: type[signals.Decision], body: Approval | Denial | Answer, **fields: Any
) -> Decided:
    """Without the right to decide, the item must be a question that is open now, since a later one may be anything."""
    by = caller.decider(body.by)
    caller.require_unless_user("decide")
    run = await caller.run(id)
    decision = Decision(run, kind, body.request_id, by, id=body.id, **fields)
    if (is_settled := await decision.earlier_verdict()) is not None:
        return Decided(id=run.id, is_settled=is_settled)
    if not caller.may("decide"):
        if not (item := next((each for each in await run.pending() if each.id == body.id), None)):
            raise RefusedError(409, f"Run {id!r} has no open question {body.id!r:.80}. It may have been settled.")
        caller.check_may_settle(item)
    is_settled = await decision.send()
    return Decided(id=run.id, is_settled=is_settled or kind is not signals.Approval)
