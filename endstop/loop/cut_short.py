"""Runs that `max_tool_calls` cut short: telling the caller at the top, and taking sub-agents up again in a retry.

Such a run may well succeed, on less than its model wanted to know or to do. In a retry the model is told which
sub-agents to call again. Each of those then follows up its earlier run, and so has all that it had read and done.
"""

from collections.abc import Sequence
from typing import Any

from endstop.loop.state import State
from endstop.records.budget import Budget
from endstop.records.data import clip, digest, replace
from endstop.records.ids import id_above, is_part_of
from endstop.records.outcomes import Delegated
from endstop.records.result import CutShort
from endstop.records.spec import RunInput, SecondTry, Unfinished


def note_own(state: State) -> State:
    limit = state.budget.max_tool_calls
    if state.rules.warns_of_call_limit:
        state = state.warn_once(state.words.calls_ran_out.format(limit=limit))
    return _note(state, CutShort(run_id=state.run.id, agent=state.run.agent, limit=limit))


def note_sub_agents(state: State, runs: Sequence[CutShort]) -> State:
    for run in runs if state.rules.tells_of_cut_short else ():
        warning = state.words.sub_agent_cut_short.format(agent=run.agent, limit=run.limit)
        state = _note(state.warn_once(warning), run)
    return state


def _note(state: State, run: CutShort) -> State:
    """Past the limit, an agent is still named once, so that a retry gives it more."""
    known = state.omissions.cut_short
    is_news = run not in known and (
        len(known) < state.rules.most_cut_short
        or run.run_id == state.run.id
        or all(each.agent != run.agent for each in known)
    )
    if not (is_news and state.rules.tells_of_cut_short):
        return state
    return state.with_(replace(state.omissions, cut_short=(*known, run)))


def start_of_sub_agent(state: State, delegated: Delegated) -> dict[str, Any]:
    """The fields of a sub-agent's request that a retry may change."""
    if not (second := state.request.second_try):
        return {"input": delegated.task}
    earlier = _earlier_run(state, second, delegated)
    below = [
        each for each in second.sub_agents if earlier and each != earlier and is_part_of(each.run_id, earlier.run_id)
    ]
    fields = {"input": delegated.task, "second_try": second.model_copy(update={"sub_agents": tuple(below)})}
    if earlier:
        return fields | {"after": earlier.run_id}
    # It begins anew, so it has to be told what has been done.
    return fields | {"input": f"{delegated.task}\n\n{second.calls_made}"} if second.calls_made else fields


def started(state: State, request: RunInput) -> State:
    """Each earlier run is followed up only once."""
    if not (request.after and (second := state.request.second_try)):
        return state
    rest = tuple(each for each in second.sub_agents if not is_part_of(each.run_id, request.after))
    second = second.model_copy(update={"sub_agents": rest})
    return replace(state, request=state.request.model_copy(update={"second_try": second}))


def with_more_calls(budget: Budget, request: RunInput) -> Budget:
    """A sub-agent that was cut short gets the retry's counts of calls, where those are larger than its own."""
    second = request.second_try
    if not (second and second.budget and request.agent in second.agents):
        return budget
    return replace(
        budget,
        max_tool_calls=max(budget.max_tool_calls, second.budget.max_tool_calls),
        max_llm_calls=max(budget.max_llm_calls, second.budget.max_llm_calls),
    )


def _earlier_run(state: State, second: SecondTry, delegated: Delegated) -> Unfinished | None:
    """The one that had this task. A model may put a task in other words, so an agent's only one will do too."""
    ids = {each.run_id for each in second.sub_agents}
    own = [each for each in second.sub_agents if each.agent == delegated.agent and id_above(each.run_id) not in ids]
    task = digest(clip(delegated.task, state.rules.task_excerpt))
    return next((each for each in own if each.task == task), own[0] if len(own) == 1 else None)
