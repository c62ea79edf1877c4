"""What must hold of the records that hooks get. The journal alone says which agent each event belongs to."""

# What an agent does. The other events tell what was done to the run.
DEEDS = {
    *("run_started", "model_started", "model_replied", "model_failed", "tool_started", "tool_ended", "late_result"),
    *("asked", "decided", "wait_started", "sub_agent_started", "answer_rejected", "compacted", "handed_off"),
}


def check_hooks(world):
    given = [(cursor, each.run.agent) for each in world.records for cursor in range(each.after + 1, each.through + 1)]
    assert [cursor for cursor, _ in given] == sorted(dict(given)), "An event was given twice, or out of order."
    assert all(world.has_hooks(agent) for _, agent in given)
    given, agent, callers = dict(given), "agent", {}
    for event in world.journal:
        if event.type == "tool_started":
            callers[event.call.id] = agent
        doer = callers[event.result.call_id] if event.type == "late_result" else agent
        if event.type == "run_ended":  # An agent that no worker has described yet can't be told.
            doer = next((name for cursor, name in reversed(world.described) if cursor < event.cursor), None)
        if event.type in DEEDS or event.type == "run_ended":
            assert given.get(event.cursor) == (doer if doer and world.has_hooks(doer) else None), event
        if event.type == "handed_off":
            agent = event.agent
