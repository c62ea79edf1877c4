"""Carrying a request out: sending its new messages, making its decisions, and finding where its stream begins."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from ag_ui import core as ui

from endstop.api.access import Caller
from endstop.api.ag_ui import interrupts, messages
from endstop.api.ag_ui.interrupts import Decide, Place
from endstop.api.errors import RefusedError, problem_of
from endstop.api.streams import closed
from endstop.exceptions import ConfigError, ControlError, RunNotFoundError
from endstop.files.file import File
from endstop.records.events import Asked, Decided, TurnEnded, TurnStarted
from endstop.records.result import RunStatus
from endstop.runs.handles.conversation import Conversation, TurnHandle
from endstop.runs.handles.handle import RunHandle
from endstop.runs.starting.launcher import prepare
from endstop.threads import COMPUTING

MOST_MESSAGES = 50
TOO_MANY = f"Only the last {MOST_MESSAGES} messages of a request are taken."


@dataclass
class Plan:
    """What to stream: the journal `after` a cursor, until these `turns` have ended. The client knows it to `told`.

    `refusals` has why a decision failed, and `unchecked` the edits that wait for a worker, by their items' cursors.
    `refused` has why earlier messages were set aside, by their ids.
    """

    run: RunHandle[Any]
    turns: list[TurnHandle[Any]]
    after: int
    told: int
    refused: dict[str, str]
    refusals: dict[int, str] = field(default_factory=dict)
    unchecked: set[int] = field(default_factory=set)
    # The verdicts on those edits come after this cursor.
    decided_at: int = 0


async def carry_out(caller: Caller, agent: str, request: ui.RunAgentInput) -> Plan:
    """A request that is refused has decided nothing, and one that is repeated changes nothing more."""
    caller.check_agent(agent)
    if request.resume:
        caller.require_unless_user("decide")
    run = caller.client.get(await caller.claim(request.thread_id))
    with suppress(RunNotFoundError):
        if (owner := (await run.summary()).agent) not in ("", agent):
            raise ConfigError(f"The thread {request.thread_id!r} is with agent {owner!r}. Use another id.")
    chat = caller.client.conversation(run.id, agent)
    entries = {Place.parse(entry.interrupt_id): entry for entry in request.resume or ()}
    decisions = await _decisions(caller, chat, entries) if entries else {}

    given = request.messages
    if (last := messages.to_regenerate(request)) and (status := await _status(chat.turn(last.id))) and status.ending:
        given = [messages.once_more(last, request.run_id)]
    sent, refused = await _send(caller, agent, chat, given)
    if not (ids := [place.turn for place in entries][:1] + sent):
        raise ConfigError("`messages` must end with a message of the user's, or have one that this thread has had.")
    head = (await run.status()).cursor
    turns = map(chat.turn, dict.fromkeys(ids))
    if not (starts := {turn: at for turn in turns if (at := await _start(run, turn, head)) is not None}):
        raise RunNotFoundError(f"Message {ids[-1]!r} was answered, but that turn is no longer kept.")
    told = max((place.told for place in entries), default=0)
    plan = Plan(run, list(starts), min(starts.values()), told, refused, decided_at=head)

    # After the messages, so that the model reads them together with the decisions.
    for cursor, decide in decisions.items():
        try:
            if await decide() is False:
                plan.unchecked.add(cursor)
        except ControlError as error:  # If the item has been settled meanwhile, the stream tells how.
            plan.refusals[cursor] = caller.view.explain(error)
    return plan


async def _decisions(
    caller: Caller, chat: Conversation[Any], entries: dict[Place, ui.ResumeEntry]
) -> dict[int, Decide]:
    """For the items that are still open, by their cursors."""
    turn = chat.turn(next(iter(entries)).turn)
    asked: dict[int, Asked] = {}
    still_open: dict[str, int] = {}
    if await _status(turn):
        async for event in turn.events(follow=False):
            if isinstance(event, Asked):
                asked[event.cursor], still_open[event.pending.id] = event, event.cursor
            elif isinstance(event, Decided):
                still_open.pop(event.id, None)
    for place, entry in entries.items():
        if place.turn != turn.message_id or place.asked not in asked:
            raise interrupts.unknown(entry.interrupt_id)
        caller.check_may_settle(asked[place.asked].pending)
    return {
        place.asked: interrupts.decision(turn, asked[place.asked].pending, entry, caller.decider())
        for place, entry in entries.items()
        if place.asked in still_open.values()
    }


async def _send(
    caller: Caller, agent: str, chat: Conversation[Any], given: Sequence[ui.Message]
) -> tuple[list[str], dict[str, str]]:
    """Send the messages that are new. Returns the ids of those whose replies the client may lack, and what was refused.

    Only a fault of the last message refuses the request. A client goes on sending a message that was refused, so an
    earlier one is set aside, and the reason is returned under its id.
    """
    if not (unanswered := messages.unanswered(given)):
        last = [message.id for message in given if isinstance(message, ui.UserMessage)][-1:]
        return [id for id in last if await _status(chat.turn(id))], {}
    recent = unanswered[-MOST_MESSAGES:]
    known = {each.id: status for each in recent if (status := await _status(chat.turn(each.id)))}
    # One that is unknown, though a later one is known, has been set aside before.
    new = list(takewhile(lambda each: each.id not in known, reversed(unanswered)))[::-1]
    refused = {each.id: TOO_MANY for each in new[:-MOST_MESSAGES][-MOST_MESSAGES:]}
    inputs: dict[str, list[str | File]] = {}
    if new:
        options = caller.options(agent)
        chat = caller.client.conversation(chat.id, agent, close_after=caller.service.close_after, **options)
    for message in new[-MOST_MESSAGES:]:
        try:
            parts = await COMPUTING.run(partial(messages.parts_of, message))
            await prepare(agent, parts, {})  # All are checked before any is sent.
            inputs[message.id] = parts
        except (ConfigError, RefusedError) as error:
            if message is new[-1]:
                raise
            refused[message.id] = problem_of(error, caller.principal)[1].detail
    for id, parts in inputs.items():
        # In the queue, it would wait unread behind an open interrupt.
        await chat.send(parts, id=id, when_busy="steer")
    # A message that got no reply because its turn failed is past, once the user has written another.
    standing = [id for id, status in known.items() if status.ending in (None, "success") or id == recent[-1].id]
    return [*standing, *inputs], refused


async def _status(turn: TurnHandle[Any]) -> RunStatus | None:
    try:
        return await turn.status()
    except RunNotFoundError:
        return None


async def _start(run: RunHandle[Any], turn: TurnHandle[Any], head: int) -> int | None:
    """The cursor before the turn's first event, or before the turn that it waits for. None if it is past retention."""
    if first := await _first_cursor(turn):
        return first - 1
    since, span = None, 64
    while since is None:
        after, span = max(0, head - span), span * 4
        since, running = None if after else 0, ""
        async for event in run.events(after, follow=False):
            if isinstance(event, TurnStarted):
                since, running = event.cursor - 1, event.id
            elif isinstance(event, TurnEnded) and running in event.ids:
                since = event.cursor
    status = await turn.status()
    if first := await _first_cursor(turn):  # It has begun meanwhile.
        return first - 1
    return None if status.ending and status.cursor <= since else since


async def _first_cursor(turn: TurnHandle[Any]) -> int | None:
    async with closed(turn.events(follow=False)) as events:
        return first.cursor if (first := await anext(events, None)) else None
