"""What a retry must know of the runs that `max_tool_calls` cut short, or a quota. `loop/cut_short.py` acts on it."""

from contextlib import suppress

from endstop.exceptions import RunNotFoundError
from endstop.records import ids
from endstop.records.budget import Budget
from endstop.records.data import clip, digest
from endstop.records.limits import RESULT_LIMIT
from endstop.records.spec import SecondTry, Unfinished
from endstop.runs.reading import effects
from endstop.runs.reading.past import Outline, Past

OWN_CALLS = "Tool calls had run out, so some of your calls were not run. You may now make more."
SUB_AGENTS = (
    "These sub-agents ran out of {what}, so their work may be incomplete. "
    "Call each again with the same arguments, and it goes on from where it stopped:"
)
GO_ON = "Do what is still needed, repeat nothing that has been done, and then answer."
START_OF_TASK = 1_000


async def of(past: Past, outline: Outline, budget: Budget | None, calls_made: str) -> SecondTry | None:
    """A retry that has itself failed passes on what it was given, and has yet to use."""
    earlier, below = outline.request.second_try, await _sub_agents(past, outline)
    if not below:
        return earlier and earlier.model_copy(update={"budget": budget})
    assert outline.result
    # A run has the budget of the agent that it began with, whichever had it when its calls ran out.
    first = {each.run.id: each.request.agent for each in below}
    agents = [first.get(each.run_id, each.agent) for each in outline.result.cut_short if each.run_id != outline.run.id]
    return SecondTry(
        sub_agents=tuple(
            Unfinished(run_id=each.run.id, agent=each.request.agent, task=digest(each.request.input)) for each in below
        ),
        agents=tuple(dict.fromkeys([*(earlier.agents if earlier else ()), *agents])),
        budget=budget,
        calls_made=calls_made,
    )


async def note(past: Past, outline: Outline) -> str:
    """Return what the model is told, since its transcript says that no calls are left. It is empty if all could run."""
    if not (outline.result and is_unfinished(outline)):
        return ""
    own = [each for each in await _sub_agents(past, outline) if ids.is_sub_agent_of(each.run.id, outline.run.id)]
    lines = [f"- {each.request.agent}: {clip(each.request.input, START_OF_TASK)}" for each in own]
    ran_out = any(each.run_id == outline.run.id for each in outline.result.cut_short)
    if not (own or outline.result.cut_short):
        return ""
    heading = SUB_AGENTS.format(what="money" if _lacked_money(outline) else "tool calls")
    parts = [OWN_CALLS if ran_out else "", clip("\n".join([heading, *lines]), RESULT_LIMIT) if own else "", GO_ON]
    return "\n".join(filter(None, parts))


def is_unfinished(outline: Outline) -> bool:
    """Whether it ran out of tool calls or of a quota's money, so that a sub-agent's work is worth taking up."""
    return bool(outline.result and outline.result.cut_short) or _lacked_money(outline)


def _lacked_money(outline: Outline) -> bool:
    return bool(outline.result and outline.result.ending == "quota_spent")


async def _stopped_with(past: Past, outline: Outline) -> list[Outline]:
    """The sub-agents at any depth that the same quota ended, if they had done any work."""
    if not _lacked_money(outline):
        return []
    record = await effects.read(past.journal, outline.run.id, outline.after, one_turn=outline.turn is not None)
    last_round = max((each.started.step for each in record.calls.values()), default=0)
    found = []
    for child in (each.child for each in record.calls.values() if each.child and each.started.step == last_round):
        with suppress(RunNotFoundError):
            below = await past.outline(child.run_id)
            if below.result and _lacked_money(below) and (below.result.usage.total_tokens or below.request.after):
                found += [below, *await _stopped_with(past, below)]
    return found


async def _sub_agents(past: Past, outline: Outline) -> list[Outline]:
    """Those that are unfinished, and those between them and this run. One that is no longer kept is left out."""
    wanted: dict[str, None] = {}
    for each in outline.result.cut_short if outline.result else ():
        id: str | None = each.run_id
        while id and id != outline.run.id:
            wanted[id], id = None, ids.id_above(id)
    found = [each for each in await _stopped_with(past, outline) if each.run.id not in wanted]
    for id in wanted:
        with suppress(RunNotFoundError):
            found.append(await past.outline(id))
    return found
