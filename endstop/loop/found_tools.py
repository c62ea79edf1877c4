"""Deferred tools, as far as the loop knows of them.

What a model has found is in the transcript: a message's `found` names the tools that come with it. So it goes wherever
the transcript goes, and a summary takes over the names of the messages that it stands for. Finding gives no right: a
deferred tool that the run is allowed may be called whether it has been found or not.
"""

from collections.abc import Sequence

from endstop.loop.state import State
from endstop.records.data import clip
from endstop.records.messages import Call, Message, Status, ToolResult, found_in
from endstop.records.spec import FIND_TOOLS, USE_TOOL
from endstop.records.transcript import after_last_turn


def free_searches(state: State, calls: Sequence[Call]) -> set[str]:
    """The ids of the calls that `max_tool_calls` doesn't count. To defer its tools must not leave an agent fewer."""
    searches = [call.id for call in calls if call.name == FIND_TOOLS] if state.spec.deferred else []
    return set(searches[: state.rules.free_searches])


def no_such_tool(state: State, call: Call) -> tuple[Status, str]:
    spec, words = state.spec, state.words
    if spec.deferred and call.name == USE_TOOL:
        return "invalid_arguments", words.bad_relay
    names = ", ".join([*(tool.name for tool in (*spec.offered, *state.found_tools)), *spec.terminal_names])
    text = (words.no_such_tool_found if spec.deferred else words.no_such_tool).format(names=names or words.no_tools)
    return "unknown_tool", clip(text, state.rules.largest_tool_list)


def with_advice(state: State, result: ToolResult) -> ToolResult:
    """A model that guessed a tool's arguments is told where to get its schema."""
    tool = state.spec.tool(result.tool) if result.status == "invalid_arguments" else None
    if not (tool and tool.deferred) or tool in state.found_tools:
        return result
    return result.model_copy(update={"content": state.words.find_it.format(result=result.content, name=tool.name)})


def within(state: State, room: int) -> list[Message] | None:
    """The transcript without the found tools that have been unused for longest, if not all fit in `room` bytes.

    They can be found again. Those that the model has yet to see stay.
    """
    spec, messages = state.spec, state.transcript.messages
    sizes = {tool.name: tool.size for tool in state.found_tools}
    unseen = {spec.name_of(name) for name in found_in(messages[after_last_turn(messages) :])}
    met = [
        name for each in messages for name in ((*each.found, each.tool) if isinstance(each, ToolResult) else each.found)
    ]
    gone = set()
    for name in dict.fromkeys(map(spec.name_of, reversed(met))):
        room -= sizes.get(name, 0)
        if room < 0 and name in sizes and name not in unseen:
            gone.add(name)
    if not gone:
        return None
    return [
        each.model_copy(update={"found": tuple(name for name in each.found if spec.name_of(name) not in gone)})
        for each in messages
    ]
