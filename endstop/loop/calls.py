"""A turn's calls, from the model's request to exactly one result each. `slots.py` has the phases between."""

from collections.abc import Sequence
from typing import assert_never

from endstop.loop import (
    approvals,
    asks,
    children,
    compaction,
    crashes,
    cut_short,
    found_tools,
    guards,
    handoffs,
    late,
    limits,
    repeats,
    rulings,
    trail,
    untrusted,
)
from endstop.loop.slots import ChildEnded, ChildRunning, Finished, HandedOver, Open, Slot, Unverified, Waiting
from endstop.loop.state import State
from endstop.records.data import clip, digest, replace
from endstop.records.events import SubAgentStarted, ToolEnded, ToolStarted, WaitStarted
from endstop.records.messages import NEVER_RAN, Call, Status, ToolResult
from endstop.records.outcomes import (
    Delegated,
    Done,
    HandsOff,
    Lost,
    NeedsPerson,
    OutOfOrder,
    Returned,
    Ruled,
    Unstarted,
    Valid,
    WaitBegun,
)
from endstop.records.spec import ToolSpec
from endstop.records.steps import CallTool, Collect, Rule, RunChild, Verify


def open_batch(state: State, calls: Sequence[Call]) -> State:
    words, free = state.words, found_tools.free_searches(state, calls)
    if limits.lacking(state, limits.used(state, len(calls) - len(free))) and not crashes.error_for(state, calls):
        state = replace(state, slots=tuple(Open(call=call) for call in calls))
        return state.with_(replace(state.funds, holds_batch=True))
    if not guards.will_be_read(state):
        return decline(state, calls, "not_run", words.budget_spent)
    if error := crashes.error_for(state, calls):
        return decline(state, calls, "not_run", words.ended_first).end(error)
    state = replace(state, slots=tuple(Open(call=call) for call in calls))
    for call in calls:
        if call.id not in free and state.spent.tool_calls == state.budget.max_tool_calls:
            state = cut_short.note_own(finish(state, call, "not_run", words.no_calls_left))
            continue
        state = repeats.note(state if call.id in free else guards.count_tool_call(state), call)
        if call.name in state.spec.withheld:
            state = finish(state, call, "denied", words.withheld)
        elif not state.spec.tool(call.name):
            state = finish(state, call, *found_tools.no_such_tool(state, call))
        elif untrusted.on_call(state, call.name) == "deny":
            text = words.denied_as_untrusted.format(sources=", ".join(untrusted.sources(state)))
            state = finish(state, call, "denied", text)
    return state


def reopen_batch(state: State) -> State:
    """Look again at calls that are held for lack of budget. If that is still so, nothing changes."""
    if not state.funds.holds_batch or state.funds.need:
        return state
    calls = [slot.call for slot in state.slots]
    return open_batch(replace(state, slots=()).with_(replace(state.funds, holds_batch=False)), calls)


def decline(state: State, calls: Sequence[Call], status: Status, text: str) -> State:
    """Answer all of a turn's calls alike, without running any."""
    results = [result_of(call, status, text) for call in calls]
    for result in results:
        state = state.log(ToolEnded(result=result))
    return state.add(*results)


def next_step(state: State, at_once: int) -> Rule | CallTool | Verify | RunChild | Collect | None:
    if collect := collect_step(state):
        return collect
    if state.funds.holds_batch:
        return None
    if state.people.paused or sum(slot.call.id in state.lanes for slot in state.slots) >= at_once:
        return None
    for slot in rulings.may_start(state):
        match slot:
            case Open():
                return _tool_step(state, slot)
            case Unverified():
                return Verify(
                    run=state.run,
                    call=slot.call,
                    approved=slot.approved,
                    edited=slot.edited,
                    ruling=slot.ruling,
                    untrusted=untrusted.sources(state),
                    progress=_progress(state),
                )
            case HandedOver() if not state.funds.is_held:
                return children.step(state, slot)
            case HandedOver() | Waiting() | ChildRunning() | ChildEnded() | Finished():
                pass
            case _:
                assert_never(slot)
    return None


def _tool_step(state: State, slot: Open) -> Rule | CallTool:
    tool = spec_of(state, slot.call)
    limit = result_limit(state)
    kind = Rule if rulings.needs_own_step(state, slot) else CallTool
    return kind(
        run=state.run,
        schema_digest=digest(tool.parameters),
        limit=limit,
        timeout=tool.timeout,
        seal=slot.seal,
        gate="always" if untrusted.needs_person(state, slot) else tool.gate,
        has_policy=state.spec.has_policy,
        takes_files=state.rules.takes_files,
        takes_waits=state.rules.takes_waits,
        checkpoint=slot.checkpoint,
        untrusted=untrusted.sources(state),
        on_effect=untrusted.on_effects(state),
        progress=_progress(state),
        is_out_of_order=not (slot.ruling or rulings.is_in_order(state)),
        **slot.basics,
    )


def _progress(state: State) -> int | None:
    return state.progress if state.rules.rules_in_order else None


def collect_step(state: State) -> Collect | None:
    for slot in state.slots:
        if isinstance(slot, ChildEnded) and slot.call.id not in state.lanes:
            call = slot.call.model_copy(update={"arguments": "{}"})
            step = Collect(run=state.run, call=call, run_id=children.run_id(state, call), limit=result_limit(state))
            if state.rules.gates_untrusted:
                own = (slot.call.name,) if spec_of(state, call).untrusted else ()
                sources = (*state.conduct.all_untrusted, *own)
                return step.model_copy(update={"untrusted": sources, "trail_is_missing": slot.trail is None})
            return step
    return None


def started(state: State, step: Rule | CallTool | RunChild) -> State:
    slot = slot_of(state, step.call.id)
    if isinstance(step, RunChild):
        share = step.request.parent
        assert isinstance(slot, HandedOver) and share
        running = ChildRunning(**slot.basics, delegated=slot.delegated, share=share)
        state = cut_short.started(state, step.request)
        state = put(state, running if share.lacks_lock else replace(running, lock="held"))
        return state.log(SubAgentStarted(call_id=step.call.id, agent=step.request.agent, run_id=step.run_id))
    assert isinstance(slot, Open)
    uses_lock = not (step.ruling or step.is_out_of_order)
    state = put(state, replace(slot, uses_lock=uses_lock, is_only_ruled_on=isinstance(step, Rule)))
    if slot.is_only_ruled_on and step.ruling:  # The journal shows a ruling and its call as one piece of work.
        return state
    tool = spec_of(state, step.call)
    read_only, undo_key = tool.read_only or bool(state.request.rehearses), state.run.key if tool.undoable else ""
    return state.log(ToolStarted(call=step.call, attempt=step.attempt, read_only=read_only, undo_key=undo_key))


def rule_ended(
    state: State, step: Rule, outcome: Ruled | Returned | NeedsPerson | OutOfOrder | Lost | Unstarted
) -> State:
    slot = slot_of(state, step.call.id)
    assert isinstance(slot, Open)
    state = crashes.step_ended(state, step.call, outcome)
    match outcome:
        case Ruled():
            assert not untrusted.needs_person(state, slot)  # Its step had the gate "always".
            state = state.with_(replace(state.conduct, rulings=state.conduct.rulings + 1))
            return put(state, replace(slot, ruling=outcome))
        case Returned():
            return _returned(state, slot, outcome)
        case NeedsPerson() | OutOfOrder():
            return _undecided(state, slot, outcome)
        case Lost() | Unstarted():
            return finish(state, slot.call, "not_run", outcome.reason)
        case _:
            assert_never(outcome)


def _undecided(state: State, slot: Open, outcome: NeedsPerson | OutOfOrder) -> State:
    """The call will be ruled on anew, once it has the lock or an approval. A question has been let through already."""
    if isinstance(outcome, OutOfOrder):
        return put(state, replace(slot, needs_lock=True))
    if outcome.kind == "approval":
        state = approvals.asked_again(put(state, replace(slot, ruling=None)), slot.call.id)
    timeout = spec_of(state, slot.call).approval_timeout
    return asks.open(state, slot.call.id, slot.call.name, untrusted.explained(state, outcome), timeout)


def tool_ended(
    state: State,
    step: CallTool,
    outcome: Returned | NeedsPerson | OutOfOrder | Delegated | WaitBegun | HandsOff | Lost | Unstarted,
) -> State:
    slot, tool, rules = slot_of(state, step.call.id), spec_of(state, step.call), state.rules
    assert isinstance(slot, Open)
    state = crashes.step_ended(state, step.call, outcome)
    if has_advanced := isinstance(outcome, Lost) and outcome.checkpoint not in ("", slot.checkpoint):
        assert isinstance(outcome, Lost)
        slot = replace(slot, checkpoint=outcome.checkpoint)
    match outcome:
        case Returned():
            return _returned(state, slot, outcome)
        case NeedsPerson() | OutOfOrder():
            return _undecided(state, slot, outcome)
        case Delegated():
            return put(state, HandedOver(**slot.basics, delegated=outcome))
        case WaitBegun():
            waiting = Waiting(**slot.basics, key=outcome.key, until=state.now + outcome.seconds)
            waiting = replace(waiting, ruling=Ruled(rewritten=outcome.rewritten))
            return put(state, waiting).log(WaitStarted(wait=waiting.shown, rewritten=outcome.rewritten))
        case HandsOff():
            return _hand_off(state, slot, outcome.agent)
        case Unstarted() if slot.attempt == 1:
            return finish(state, slot.call, "not_run", outcome.reason)
        case Lost() if (outcome.drained or has_advanced) and tool.idempotent and slot.drains < rules.most_drains:
            return put(state, replace(slot, attempt=slot.attempt + 1, drains=slot.drains + 1))
        case Lost() if tool.idempotent and slot.attempt - slot.drains < rules.most_attempts:
            return put(state, replace(slot, attempt=slot.attempt + 1))
        case Lost() | Unstarted():
            return _unknown(state, slot, outcome)
        case _:
            assert_never(outcome)


def verified(state: State, step: Verify, outcome: Valid | Lost | Unstarted) -> State:
    slot = slot_of(state, step.call.id)
    assert isinstance(slot, Unverified)
    happened = isinstance(outcome, Valid) and outcome.value is True
    return _record(state, slot, ToolEnded(result=slot.unverified.model_copy(update={"verified": happened})))


def child_ended(state: State, step: RunChild, outcome: Done | Lost | Unstarted) -> State:
    slot = slot_of(state, step.call.id)
    assert isinstance(slot, ChildRunning)
    if isinstance(outcome, Unstarted) and slot.attempt == 1:
        return finish(state, slot.call, "not_run", outcome.reason)
    handed = outcome.trail if isinstance(outcome, Done) else None
    ended = ChildEnded(**slot.basics, delegated=slot.delegated, share=slot.share, lock=slot.lock, trail=handed)
    state = untrusted.note(state, handed.untrusted if handed else ())
    state = crashes.child_ended(state, slot.call, handed.lost_workers if handed else 0)
    state = approvals.child_ended(state, slot.call.id, handed)
    return put(asks.withdraw(state, child=step.run_id), ended)


def collected(state: State, step: Collect, outcome: Returned | Lost | Unstarted) -> State:
    slot = slot_of(state, step.call.id)
    return _returned(state, slot, outcome) if isinstance(outcome, Returned) else _unknown(state, slot, outcome)


def _hand_off(state: State, slot: Open, agent: str) -> State:
    if refusal := state.words.ended_first if state.ending else handoffs.refusal(state):
        return finish(state, slot.call, "not_run", refusal)
    state = state.with_(replace(state.team, handing_to=agent, handoffs=state.team.handoffs + 1))
    return finish(state, slot.call, "ok", state.words.handed_off.format(agent=agent))


def _returned(state: State, slot: Slot, outcome: Returned) -> State:
    if outcome.usage:
        state = guards.charge(state, outcome.usage)
        state = state.with_(replace(state.spent, delegated=state.spent.delegated + outcome.usage))
    state = cut_short.note_sub_agents(untrusted.note(state, outcome.untrusted), outcome.cut_short)
    event = ToolEnded(
        result=found_tools.with_advice(state, outcome.result),
        duration_ms=outcome.duration_ms,
        rewritten=outcome.rewritten,
        usage=outcome.usage,
        value=outcome.value,
        is_rehearsed=outcome.is_rehearsed,
    )
    return _record(state, slot, event)


def _unknown(state: State, slot: Slot, outcome: Lost | Unstarted) -> State:
    partial = ""
    if isinstance(outcome, Lost):
        state, partial = late.expect(state, outcome), outcome.text
    text = f"{outcome.reason} {state.words.may_still_run}"
    if partial:
        text += state.words.partial_output.format(text=partial)
    result = result_of(slot.call, "outcome_unknown", clip(text, result_limit(state)), partial=bool(partial))
    if spec_of(state, slot.call).verifies:
        return put(state, Unverified(**slot.basics, unverified=result))
    return _record(state, slot, ToolEnded(result=result))


def skip_unfunded_children(state: State) -> State:
    """A sub-agent's least share would still buy it a model call, so none starts once the budget is spent."""
    for slot in state.slots:
        if isinstance(slot, HandedOver) and guards.spent(state) and not state.funds.is_held:
            state = finish(state, slot.call, "not_run", state.words.budget_spent)
    return state


def close_batch(state: State) -> State:
    """Once every call has its result, the results join the transcript in call order."""
    results = [slot.result for slot in state.slots if isinstance(slot, Finished)]
    if not state.slots or len(results) < len(state.slots):
        return state
    let_through = [call for slot in state.slots if isinstance(slot, Finished) for call in slot.trail_calls]
    state = trail.extend(replace(state.add(*results), slots=()), let_through)
    return state if state.ending else repeats.check(state)


def abandon(state: State) -> State:
    """Give each open call a truthful result, because the run is ending."""
    words = state.words
    for slot in state.slots:
        if isinstance(slot, Finished):
            continue
        may_be_running = slot.call.id in state.lanes and not (isinstance(slot, Open) and slot.is_only_ruled_on)
        if isinstance(slot, Open | HandedOver) and slot.attempt == 1 and not may_be_running:
            state = finish(state, slot.call, "not_run", words.ended_first)
        elif isinstance(slot, Waiting):
            state = finish(state, slot.call, "cancelled", words.ended_waiting)
        else:
            state = finish(state, slot.call, "outcome_unknown", f"{words.ended_meanwhile} {words.may_still_run}")
    return close_batch(state)


def finish(state: State, call: Call, status: Status, text: str) -> State:
    return _record(state, slot_of(state, call.id), ToolEnded(result=result_of(call, status, text)))


def _record(state: State, slot: Slot, event: ToolEnded) -> State:
    result, words = event.result, state.words
    if slot.attempt > 1 and result.status in NEVER_RAN:
        text = words.earlier_attempt.format(may_still_run=words.may_still_run, result=result.text)
        result = result.model_copy(update={"status": "outcome_unknown", "content": text})
    state = approvals.call_ended(state, result)
    if slot.edited:  # Or the model would say that what it asked for was done.
        text = words.edited.format(arguments=state.brief(slot.call.arguments), result=result.content)
        result = result.model_copy(update={"content": text})
    finished = Finished(**slot.basics, result=result, trail_calls=trail.of_result(state, slot, result, event.rewritten))
    return put(untrusted.note_result(state, result).log(event.model_copy(update={"result": result})), finished)


def result_of(call: Call, status: Status, text: str, *, partial: bool = False) -> ToolResult:
    return ToolResult(call_id=call.id, tool=call.name, status=status, content=text, partial=partial)


def result_limit(state: State) -> int:
    """The bytes that one result may take, so that the whole batch leaves room in the window."""
    rules = state.rules
    low, high = (compaction.capacity(state, share) for share in rules.batch_shares)
    batch = min(rules.largest_batch, high - low or rules.largest_batch)
    return max(rules.smallest_result, min(rules.largest_result, batch // len(state.slots)))


def slot_of(state: State, call_id: str) -> Slot:
    return next(slot for slot in state.slots if slot.call.id == call_id)


def spec_of(state: State, call: Call) -> ToolSpec:
    tool = state.spec.tool(call.name)
    assert tool  # A call to an unknown tool is answered when its batch opens.
    return tool


def put(state: State, slot: Slot) -> State:
    return replace(state, slots=tuple(slot if old.call.id == slot.call.id else old for old in state.slots))
