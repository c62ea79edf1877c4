"""Passing a run, with its transcript and what is left of its budgets, to another agent."""

from endstop.loop import hooks
from endstop.loop.groups import Repeats, Retries, Window
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.events import HandedOff
from endstop.records.messages import ToolResult
from endstop.records.steps import RunRef, handoff_key
from endstop.records.transcript import Transcript, after_last_turn


def refusal(state: State) -> str | None:
    """Why the run can't be handed off now, if so."""
    if state.team.handing_to:
        return state.words.already_handed_off.format(agent=state.team.handing_to)
    return state.words.no_handoffs_left if state.team.handoffs >= state.budget.max_handoffs else None


def switch(state: State) -> State:
    """Once the round is over. To go back to an earlier agent sheds the policies of those after it."""
    if not (agent := state.team.handing_to):
        return state
    path = state.team.path
    before = path[: path.index(agent)] if agent in path else path
    path = () if agent == state.request.agent else (*before, agent)
    state = state.log(HandedOff(agent=agent, previous=state.run.agent))
    state = hooks.cut_record(state, hooks.audience(state))
    team = replace(state.team, path=path, handing_to=None, handed_off_by=state.run.agent)
    state = state.with_(team, Retries(), Window(), Repeats())
    return replace(state, stage="prepare", run=current_run(state))


def call_off(state: State) -> State:
    """The run has ended in the round of a handoff, whose result must not tell the old agent that it is the new one."""
    if not (agent := state.team.handing_to) or not state.rules.keeps_stopped_rounds:
        return state
    words, messages = state.words, list(state.transcript.messages)
    told = (words.handed_off.format(agent=agent), words.already_handed_off.format(agent=agent))
    truth = words.not_handed_off.format(agent=agent)
    for at in range(after_last_turn(messages), len(messages)):
        if isinstance(result := messages[at], ToolResult) and result.content.endswith(told):
            messages[at] = result.model_copy(update={"status": "not_run", "content": truth})
    state = replace(state, transcript=Transcript().add(*messages))
    return state.with_(replace(state.team, handing_to=None)).warn(truth)


def current_run(state: State) -> RunRef:
    """The run's identity, under the agent that now has it. Every agent that it came through stays above that one."""
    request, path = state.request, state.team.path
    parent, variant = request.parent, request.variant
    home = parent.key if parent else variant.key if variant else request.agent
    *above, key = [*(parent.ancestors if parent else ()), home] + [handoff_key(home, name) for name in path]
    changes = {"agent": path[-1] if path else request.agent, "key": key, "ancestors": tuple(above)}
    return state.run.model_copy(update=changes | {"context": request.context, "edition": state.run.edition + 1})
