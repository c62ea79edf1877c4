"""Untrusted results. Once the model has read one, it may be obeying a stranger, so each later effect needs a person.

A source is first noted as `arriving`, when its text reaches the run. It counts as read when the next model call
begins. So the other calls of the round that fetched a page aren't held up: the model wrote them before it saw it.

The mark is a field of the state, and nothing clears it. That is how it outlasts summaries, handoffs, the turns of a
conversation and continue-as-new. Where text passes from one run to another, the mark passes with it:

    a task for a sub-agent         children.step
    a sub-agent's answer           calls.child_ended
    a follow-up, retry or fork     opening.ended, from `Inherited`
    memory and feedback            closing.next_step, and opening.ended from `Prepared`
    an artifact                    its key says so, and `read_artifact` reports that like any untrusted tool
"""

from collections.abc import Iterable

from endstop.loop.slots import Slot
from endstop.loop.state import State
from endstop.records.data import replace
from endstop.records.messages import NEVER_RAN, ToolResult
from endstop.records.outcomes import NeedsPerson
from endstop.records.trail import AfterUntrusted


def note(state: State, sources: Iterable[str]) -> State:
    """Text from these sources has reached the run, and the model will read it next."""
    conduct = state.conduct
    if not (new := [name for name in dict.fromkeys(sources) if name not in conduct.all_untrusted]):
        return state
    room = max(state.rules.most_untrusted - len(conduct.all_untrusted), 0)
    return state.with_(replace(conduct, arriving=(*conduct.arriving, *new[:room])))


def note_result(state: State, result: ToolResult) -> State:
    """An error or a partial output can hold a stranger's text as well as a success can."""
    tool = state.spec.tool(result.tool)
    return note(state, [tool.name]) if tool and tool.untrusted and result.status not in NEVER_RAN else state


def note_past_results(state: State) -> State:
    """A deploy may have marked a tool whose results an earlier turn, or the run that this one follows, has read."""
    if not (marked := {tool.name for tool in state.spec.tools if tool.untrusted}):
        return state
    results = [each for each in state.transcript.messages if isinstance(each, ToolResult)]
    ran = {each.tool for each in results if each.status not in NEVER_RAN} | {call.tool for call in state.conduct.trail}
    return note(state, sorted(marked & set(map(state.spec.name_of, ran))))


def read(state: State) -> State:
    conduct = state.conduct
    return state.with_(replace(conduct, untrusted=conduct.all_untrusted, arriving=())) if conduct.arriving else state


def sources(state: State) -> tuple[str, ...]:
    """What the model had read when it wrote its latest reply."""
    return state.conduct.untrusted if state.rules.gates_untrusted else ()


def on_effects(state: State) -> AfterUntrusted:
    return state.spec.settings.after_untrusted if sources(state) else "allow"


def on_call(state: State, tool_name: str) -> AfterUntrusted:
    tool = state.spec.tool(tool_name)
    return "allow" if tool and tool.read_only else on_effects(state)


def needs_person(state: State, slot: Slot) -> bool:
    return not slot.approved and on_call(state, slot.call.name) == "ask"


def explained(state: State, need: NeedsPerson) -> NeedsPerson:
    """Whoever approves a call should know what the model had read, whatever the reason for asking."""
    if need.kind != "approval" or not (names := tuple(dict.fromkeys(map(state.spec.name_of, sources(state))))):
        return need
    reason = f"{state.words.read_untrusted.format(sources=', '.join(names))} {need.reason}".strip()
    return need.model_copy(update={"untrusted": names, "reason": reason})
