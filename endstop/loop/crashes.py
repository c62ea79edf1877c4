"""A tool that takes its worker down with it, and with that every other run's steps there.

A run can't tell whether its tool killed the worker or was only running on it. But one that is lost time after time is
no bystander. So the run counts, and ends if the model then calls that tool again. Calls of one tool that were in flight
together count once, since one death takes them all.
"""

from collections import Counter
from collections.abc import Sequence

from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.errors import AgentToolCrashError
from endstop.records.messages import NEVER_RAN, Call
from endstop.records.outcomes import Lost, Outcome, Returned


def step_ended(state: State, call: Call, outcome: Outcome) -> State:
    crashes = state.crashes
    was_beside_a_loss = call.id in crashes.lost_together
    state = state.with_(replace(crashes, lost_together=tuple(id for id in crashes.lost_together if id != call.id)))
    if isinstance(outcome, Returned) and outcome.result.status not in NEVER_RAN:
        return clear(state, call.name)
    # Only a worker that fell silent leaves the id of its step.
    if not (isinstance(outcome, Lost) and outcome.step_id) or outcome.drained or was_beside_a_loss:
        return state
    name = state.spec.name_of(call.name)
    others = (slot.call for slot in state.slots if slot.call.id in state.lanes)
    in_flight = tuple(other.id for other in others if state.spec.name_of(other.name) == name)
    in_flight += tuple(id for id in state.crashes.lost_together if id not in in_flight)
    return _add(state.with_(replace(state.crashes, lost_together=in_flight)), call.name, 1)


def child_ended(state: State, call: Call, lost_workers: int) -> State:
    """A sub-agent's losses count for the tool that started it, or the model could go on by starting another."""
    return _add(state, call.name, lost_workers) if lost_workers else clear(state, call.name)


def _add(state: State, tool: str, count: int) -> State:
    crashes, names = state.crashes, (state.spec.name_of(tool),) * count
    return state.with_(
        replace(crashes, lost_in=(*crashes.lost_in, *names), lost_in_a_row=crashes.lost_in_a_row + names)
    )


def clear(state: State, tool: str) -> State:
    name, crashes = state.spec.name_of(tool), state.crashes
    return state.with_(replace(crashes, lost_in_a_row=tuple(each for each in crashes.lost_in_a_row if each != name)))


def error_for(state: State, calls: Sequence[Call]) -> AgentToolCrashError | None:
    """Why the run ends in place of making these calls, if it does."""
    rules, crashes = state.rules, state.crashes
    if not rules.bounds_crashes:
        return None
    in_a_row, in_all = Counter(crashes.lost_in_a_row), Counter(crashes.lost_in)
    for tool in (state.spec.name_of(call.name) for call in calls):
        if in_a_row[tool] >= rules.most_losses_in_a_row or (in_all[tool] and in_all.total() >= rules.most_losses):
            count = in_all[tool]
            message = state.words.tool_crashed.format(tool=tool, count=count)
            return AgentToolCrashError(message=message, tool=tool, count=count)
    return None
