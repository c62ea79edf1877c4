"""What a run's tool calls did to the world, read from its journal.

The journal is used because it has every call, while the transcript loses those that compaction takes out.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pydantic_core import to_json

from endstop.exceptions import RunNotFoundError
from endstop.models.normalise import argument_object
from endstop.records import events as on
from endstop.records.data import clip
from endstop.records.effects import Effect, EffectState, OtherRun
from endstop.records.ids import call_of_item, retried_turn
from endstop.records.messages import NEVER_RAN, Call, ToolResult
from endstop.records.spec import UndoTarget
from endstop.runs.reading import undos
from endstop.runs.reading.first_release import READ_ONLY_TOOLS
from endstop.runs.reading.undos import Journals, Try

# An effect, with what came of trying to undo it.
Tried = tuple[Effect, Try | None]
# A function that gives the cursors of a conversation's turns that may have been undone by hand, or None if any may.
UndoneTurns = Callable[[str], Awaitable[set[int] | None]]

LONGEST_DETAIL = 500


@dataclass
class CallRecord:
    """All that the journal says of one tool call.

    `asked` is the call as the model made it, before any person or policy changed its arguments. `cursor` is that of the
    latest event that moved the call on. In a conversation, `turn_after` is the cursor just before the call's turn,
    which names that turn's undo.
    """

    started: on.ToolStarted
    asked: Call
    cursor: int
    turn_after: int
    result: ToolResult | None = None
    rewritten: dict[str, Any] | None = None
    value: str | None = None
    is_with_person: bool = False
    approved: bool = False
    has_begun_waiting: bool = False
    child: OtherRun | None = None

    @property
    def call(self) -> Call:
        """The call with the arguments that it ran with, as far as those are known."""
        call = self.started.call
        return (
            call if self.rewritten is None else call.model_copy(update={"arguments": to_json(self.rewritten).decode()})
        )

    @property
    def state(self) -> EffectState | None:
        """None if the call had no effect. If its tool failed, the state is unknown, since it may have got halfway."""
        if self.started.read_only or self.child or self.is_with_person or self.asked.name in READ_ONLY_TOOLS:
            return None
        if self.has_begun_waiting or (self.result and (self.result.status == "ok" or self.result.verified)):
            return "done"
        return None if self.result and self.result.status in NEVER_RAN else "unknown"


@dataclass
class RunRecord:
    """All that the journal says of a run's calls. `missing` counts the events that are no longer kept."""

    run_id: str
    calls: dict[str, CallRecord] = field(default_factory=dict)
    began: on.RunStarted | None = None
    has_ended: bool = False
    missing: int = 0
    first_time: datetime | None = None
    # For each turn that is a retry, by the cursor before it, the turn that it retries.
    retried_turns: dict[int, int] = field(default_factory=dict)
    retried: UndoTarget | None = None
    # The cursors before the turns that ended in success.
    succeeded: set[int] = field(default_factory=set)

    @property
    def in_order(self) -> list[CallRecord]:
        return sorted(self.calls.values(), key=lambda made: made.cursor)

    @property
    def may_get_late_results(self) -> bool:
        return any(made.result and made.result.status == "outcome_unknown" for made in self.calls.values())


async def read(journals: Journals, run_id: str, after: int = 0, *, one_turn: bool = False) -> RunRecord:
    """With `one_turn`, it has only the run or the turn whose events come `after` the cursor."""
    record, turn_after, seen = RunRecord(run_id), after, after
    lacks_start = False
    async for event in journals(run_id, after):
        if not record.first_time:
            record.first_time, lacks_start = event.time, one_turn and after > 0 and event.cursor > after + 1
        if lacks_start and isinstance(event, on.TurnStarted | on.TurnEnded):
            # What is still kept may be of a later turn, whose effects this one's undo must never touch.
            return RunRecord(
                run_id, has_ended=True, missing=record.missing or event.cursor - after - 1, first_time=record.first_time
            )
        if not (one_turn and record.has_ended):
            record.missing, seen = record.missing + event.cursor - seen - 1, event.cursor
            turn_after = event.cursor - 1 if isinstance(event, on.TurnStarted) else turn_after
            _take_in_event(record, event, turn_after)
        elif isinstance(event, on.LateResult):
            _take_in_event(record, event, turn_after)
        if one_turn and record.has_ended and not (lacks_start or record.may_get_late_results):
            break
    if one_turn and after in record.retried_turns:
        record.retried = UndoTarget(run_id=run_id, after=record.retried_turns[after])
    return record


def _take_in_event(record: RunRecord, event: on.Event, turn_after: int) -> None:
    calls = record.calls
    match event:
        case on.RunStarted():
            record.began = event
            if event.retry_of and event.retry_of != record.run_id:
                record.retried = UndoTarget(run_id=event.retry_of, after=event.of_cursor)
        # Its id tells, since a retry that can't be set up has no `run_started`.
        case on.TurnStarted() if (earlier := retried_turn(event.id)) and earlier < turn_after:
            record.retried_turns[turn_after] = earlier
        case on.TurnEnded() if not event.result.error:
            record.succeeded.add(turn_after)
        case on.RunEnded():
            record.has_ended = True
        case on.ToolStarted(call=call):
            made = calls.setdefault(call.id, CallRecord(event, call, event.cursor, turn_after))
            made.started, made.cursor, made.is_with_person = event, event.cursor, False
        case on.Asked(pending=pending) if pending.call_id in calls:
            calls[pending.call_id].is_with_person = calls[pending.call_id].started.attempt == 1
        case on.Decided(decision="approved") if call_of_item(event.id) in calls:
            calls[call_of_item(event.id)].approved = True
        case on.SubAgentStarted() if event.call_id in calls:
            calls[event.call_id].child = OtherRun(cursor=event.cursor, run_id=event.run_id, agent=event.agent)
        case on.WaitStarted(wait=wait) if wait.call_id in calls:
            made = calls[wait.call_id]
            made.has_begun_waiting, made.cursor, made.value = True, event.cursor, to_json(wait.key).decode()
            made.rewritten = event.rewritten
        case on.ToolEnded(result=result) | on.LateResult(result=result) if result.call_id in calls:
            made = calls[result.call_id]
            made.result = result
            if not made.has_begun_waiting:
                made.cursor, made.rewritten, made.value = event.cursor, event.rewritten, event.value


async def effects(
    journals: Journals, run_id: str, after: int = 0, *, one_turn: bool = False, undone: UndoneTurns | None = None
) -> list[Effect]:
    """Return a run's effects, oldest first.

    Those of the run that it retries come before its own, and a sub-agent's stand where the call that started it does.
    Without `undone`, each turn of a conversation costs a request for its undo.
    """
    return [effect for effect, _ in await _with_tries(journals, run_id, after, one_turn=one_turn, undone=undone)]


async def attempt_to_await(journals: Journals, target: UndoTarget, *, retry_failed: bool) -> int:
    """Return the number of the attempt that serves a request to undo the target.

    That is a new one only if the latest has ended and has left something. Otherwise it is the latest itself.
    """
    made = await undos.attempts(journals, target)
    if not made or made[-1].is_stranger or not made[-1].has_ended:
        return len(made) or 1
    with suppress(RunNotFoundError):
        found = await _with_tries(journals, target.run_id, target.after, one_turn=True)
        if any(effect.tool and undos.is_due(tried, retry_failed=retry_failed) for effect, tried in found):
            return len(made) + 1
    # If another caller's attempt has begun meanwhile, that is why nothing is left, and it may not be over.
    return len(await undos.attempts(journals, target))


async def _with_tries(
    journals: Journals, run_id: str, after: int = 0, *, one_turn: bool = False, undone: UndoneTurns | None = None
) -> list[Tried]:
    record = await read(journals, run_id, after, one_turn=one_turn)
    found = await _effects_of_other_run(journals, record, record.retried) if record.retried else []
    if record.missing:
        found.append(_unknown_effects(record, run_id, f"{record.missing:,} of this run's events are no longer kept."))
    tries: dict[int, dict[str, Try]] = {}
    # Only a turn that failed is undone by a worker, as its own duty or with its retry. Any other undo is a client's.
    if undone and record.succeeded and record.calls and (by_hand := await undone(run_id)) is not None:
        tries = {turn: {} for turn in record.succeeded - by_hand}
    for made in record.in_order:
        if made.child:
            child = UndoTarget(run_id=made.child.run_id)
            found += await _effects_of_other_run(journals, record, child, is_certain=_has_run(made))
        elif state := made.state:
            if made.turn_after not in tries:
                target = UndoTarget(run_id=run_id, after=made.turn_after)
                tries[made.turn_after] = undos.latest_tries(await undos.attempts(journals, target))
            detail = "" if state == "done" else made.result.content if made.result else "It is still running."
            tried = tries[made.turn_after].get(made.asked.id)
            effect = Effect(
                run_id=run_id,
                call_id=made.asked.id,
                tool=made.asked.name,
                arguments=argument_object(made.call),
                state=tried.state if tried else state,
                status=made.result.status if made.result else None,
                detail=clip(tried.detail if tried else detail, LONGEST_DETAIL),
                time=made.started.time,
            )
            found.append((effect, tried))
    return found


async def calls_of_family(journals: Journals, run_id: str, after: int = 0) -> list[CallRecord]:
    """Return every call of a run or a turn, of its sub-agents, and of what it retries or was forked from."""
    record = await read(journals, run_id, after, one_turn=after > 0)
    others = [(made.child.run_id, 0) for made in record.in_order if made.child]
    if record.retried:
        others.append((record.retried.run_id, record.retried.after))
    if record.began and record.began.fork_of:
        others.append((record.began.fork_of, record.began.of_cursor))
    found = record.in_order
    for other in others:
        with suppress(RunNotFoundError):
            found += await calls_of_family(journals, *other)
    return found


def _has_run(made: CallRecord) -> bool:
    return made.result is not None and made.result.status not in NEVER_RAN


async def _effects_of_other_run(
    journals: Journals, record: RunRecord, other: UndoTarget, *, is_certain: bool = True
) -> list[Tried]:
    try:
        return await _with_tries(journals, other.run_id, other.after, one_turn=other.after > 0)
    except RunNotFoundError:
        return (
            [_unknown_effects(record, other.run_id, "This run has been deleted, or has expired.")] if is_certain else []
        )


def _unknown_effects(record: RunRecord, run_id: str, why: str) -> Tried:
    assert record.first_time
    detail = f"{why} What was done there isn't listed."
    time = record.first_time
    return Effect(run_id=run_id, call_id="", tool="", arguments={}, state="unknown", detail=detail, time=time), None
