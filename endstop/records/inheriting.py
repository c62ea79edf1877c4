"""What a sub-agent and an undo take from the run that they belong to.

The loop starts both, and a client can start an undo too. A retry and a fork aren't here, since they take everything.
"""

from typing import Any

from endstop.records.spec import RunInput, UndoTarget


def sub_agent_request(above: RunInput, **own: Any) -> RunInput:
    """A sub-agent is counted with its parent, and may do no more than its parent may."""
    return RunInput(labels=above.labels, allowed_tools=above.allowed_tools, rehearses=above.rehearses, **own)


def undo_request(above: RunInput, target: UndoTarget, *, agent: str, task: str, context: dict[str, Any]) -> RunInput:
    """An undo is counted with its run. It has no model, so `task` is only what a listing shows for it."""
    return RunInput(labels=above.labels, agent=agent, input=task, context=context, undo=target)
