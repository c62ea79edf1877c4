"""A turn's calls, from the model's request to exactly one result each."""

from collections.abc import Sequence

from endstop.loop import asks, children, compaction, guards
from endstop.loop.state import Slot, State
from endstop.records.data import REASON_LIMIT, RESULT_LIMIT, clip, digest, replace
from endstop.records.events import SubAgentStarted, ToolEnded, ToolStarted
from endstop.records.messages import Call, Status, ToolResult
from endstop.records.outcomes import Delegated, Lost, NeedsPerson, Outcome, Returned, Unstarted, Valid
from endstop.records.spec import ToolSpec
from endstop.records.steps import CallTool, Collect, RunChild, Verify

NEVER_RAN = ("unknown_tool", "invalid_arguments", "denied", "not_run")

MOST_AT_ONCE = 10
MOST_ATTEMPTS = 3
BATCH_LIMIT = 2_000_000
SMALLEST_RESULT = 600

MAY_STILL_RUN = "It may have taken effect, and it may still be running. Check before you try it again."


def open_batch(state: State, calls: Sequence[Call]) -> State:
    if not guards.will_be_read(state):
        return decline(state, calls, "not_run", "The run's budget is spent.")
    state = replace(state, slots=tuple(Slot(call=call) for call in calls))
    for call in calls:
        if state.tool_calls == state.budget.max_tool_calls:
            state = finish(state, call, "not_run", "No tool calls are left. Give your final answer now.")
            continue
        state = guards.count_call(state, call)
        if call.name in state.spec.withheld:
            state = finish(state, call, "denied", "This tool is not allowed in this run.")
        elif not state.spec.tool(call.name):
            names = ", ".join([*(tool.name for tool in state.spec.tools), *state.spec.terminal_names])
            state = finish(state, call, "unknown_tool", clip(f"No such tool. There are: {names or 'none'}.", 2000))
    return state


def decline(state: State, calls: Sequence[Call], status: Status, text: str) -> State:
    """Answer all of a turn's calls alike, without running any."""
    results = [result_of(call, status, text) for call in calls]
    for result in results:
        state = state.log(ToolEnded(result=result))
    return state.add(*results)


def next_step(state: State, at_once: int) -> CallTool | Verify | RunChild | Collect | None:
    unfinished = [slot for slot in state.slots if not slot.result]
    idle = [slot for slot in unfinished if slot.call.id not in state.lanes and not state.ask(slot.call.id)]
    if collect := collect_step(state):
        return collect
    if not idle or state.paused or sum(slot.call.id in state.lanes for slot in unfinished) >= at_once:
        return None
    slot, tool = idle[0], spec_of(state, idle[0].call)
    if slot.unverified:
        return Verify(run=state.run, call=slot.call, approved=slot.approved, edited=slot.edited)
    if slot.delegated:
        return children.step(state, slot, slot.delegated)
    return CallTool(
        run=state.run,
        call=slot.call,
        schema_digest=digest(tool.parameters),
        limit=result_limit(state),
        timeout=tool.timeout,
        attempt=slot.attempt,
        approved=slot.approved,
        edited=slot.edited,
    )


def collect_step(state: State) -> Collect | None:
    for slot in state.slots:
        if slot.child_ended and not slot.result and slot.call.id not in state.lanes:
            call = slot.call.model_copy(update={"arguments": "{}"})
            return Collect(run=state.run, call=call, run_id=children.run_id(state, call), limit=result_limit(state))
    return None


def started(state: State, step: CallTool | RunChild) -> State:
    if isinstance(step, CallTool):
        return state.log(ToolStarted(call=step.call, attempt=step.attempt))
    state = put(state, replace(slot_of(state, step.call.id), share=step.request.parent))
    return state.log(SubAgentStarted(call_id=step.call.id, agent=step.request.agent, run_id=step.run_id))


def ended(state: State, step: CallTool | Verify | RunChild | Collect, outcome: Outcome) -> State:
    slot, tool = slot_of(state, step.call.id), spec_of(state, step.call)
    match outcome:
        case _ if slot.unverified:
            verified = isinstance(outcome, Valid) and outcome.value is True
            return _record(state, slot, ToolEnded(result=slot.unverified.model_copy(update={"verified": verified})))
        case Unstarted() if slot.attempt == 1 and not slot.child_ended:
            return finish(state, slot.call, "not_run", outcome.reason)
        case _ if isinstance(step, RunChild):
            return put(asks.withdraw(state, child=step.run_id), replace(slot, child_ended=True))
        case Returned():
            state = guards.charge(state, outcome.usage) if outcome.usage else state
            event = ToolEnded(**{name: value for name, value in outcome if name != "type"})
            return _record(state, slot, event)
        case NeedsPerson():
            return asks.open(state, slot.call.id, slot.call.name, outcome, tool.approval_timeout)
        case Delegated():
            return put(state, replace(slot, delegated=outcome))
        case Lost() if tool.idempotent and slot.attempt < MOST_ATTEMPTS and isinstance(step, CallTool):
            return put(state, replace(slot, attempt=slot.attempt + 1))
        case _:
            assert isinstance(outcome, Lost | Unstarted)
            partial = outcome.text if isinstance(outcome, Lost) else ""
            text = f"{outcome.reason} {MAY_STILL_RUN}" + (f"\nPartial output:\n{partial}" if partial else "")
            result = result_of(slot.call, "outcome_unknown", clip(text, result_limit(state)), partial=bool(partial))
            if tool.verifies:
                return put(state, replace(slot, unverified=result))
            return _record(state, slot, ToolEnded(result=result))


def skip_unfunded_children(state: State) -> State:
    """A sub-agent's least share would still buy it a model call, so none starts once the budget is spent."""
    for slot in state.slots:
        if slot.delegated and not (slot.share or slot.result) and guards.spent(state):
            state = finish(state, slot.call, "not_run", "The run's budget is spent.")
    return state


def close_batch(state: State) -> State:
    """Once every call has its result, the results join the transcript in call order."""
    results = [slot.result for slot in state.slots if slot.result]
    if not state.slots or len(results) < len(state.slots):
        return state
    state = replace(state.add(*results), slots=())
    return state if state.ending else guards.check_repeats(state)


def abandon(state: State) -> State:
    """Give each open call a truthful result, because the run is ending."""
    for slot in state.slots:
        if slot.result:
            continue
        if slot.call.id in state.lanes or slot.attempt > 1 or slot.share or slot.unverified:
            state = finish(state, slot.call, "outcome_unknown", f"The run ended meanwhile. {MAY_STILL_RUN}")
        else:
            state = finish(state, slot.call, "not_run", "The run ended first.")
    return close_batch(state)


def finish(state: State, call: Call, status: Status, text: str) -> State:
    return _record(state, slot_of(state, call.id), ToolEnded(result=result_of(call, status, text)))


def _record(state: State, slot: Slot, event: ToolEnded) -> State:
    result = event.result
    if slot.attempt > 1 and result.status in NEVER_RAN:
        text = f"An earlier attempt was lost with its worker. {MAY_STILL_RUN} This one was {result.text}"
        result = result.model_copy(update={"status": "outcome_unknown", "content": text})
    if slot.edited:  # Or the model would report what it asked for as what was done.
        text = f"A person changed the arguments to {clip(slot.call.arguments, REASON_LIMIT)}.\n{result.content}"
        result = result.model_copy(update={"content": text})
    return put(state.log(event.model_copy(update={"result": result})), replace(slot, result=result))


def result_of(call: Call, status: Status, text: str, *, partial: bool = False) -> ToolResult:
    return ToolResult(call_id=call.id, tool=call.name, status=status, content=text, partial=partial)


def result_limit(state: State) -> int:
    """The bytes that one result may take, so that the whole batch leaves room in the window."""
    batch = min(BATCH_LIMIT, compaction.capacity(state, 0.5) - compaction.capacity(state, 0.25) or BATCH_LIMIT)
    return max(SMALLEST_RESULT, min(RESULT_LIMIT, batch // len(state.slots)))


def slot_of(state: State, call_id: str) -> Slot:
    return next(slot for slot in state.slots if slot.call.id == call_id)


def spec_of(state: State, call: Call) -> ToolSpec:
    tool = state.spec.tool(call.name)
    assert tool, "a call to an unknown tool is answered when its batch opens"
    return tool


def put(state: State, slot: Slot) -> State:
    return replace(state, slots=tuple(slot if old.call.id == slot.call.id else old for old in state.slots))
