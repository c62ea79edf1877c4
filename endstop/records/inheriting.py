"""What a sub-agent, an undo and a follow-up take from the run that they come from.

A retry and a fork take everything, so for them there is only the question of where from.
"""

from typing import Any

from endstop.records.spec import EVERY_TOOL, Restrictions, Resumption, RunInput, UndoTarget


def sub_agent_request(above: RunInput, **own: Any) -> RunInput:
    """A sub-agent is counted with its parent, and may do no more than its parent may."""
    return RunInput(
        labels=above.labels,
        fixed_labels=above.fixed_labels,
        billed_as=above.billed_as,
        allowed_tools=above.allowed_tools,
        rehearses=above.rehearses,
        **own,
    )


def restrictions(request: RunInput, earlier: RunInput) -> Restrictions | None:
    """What the follow-up `request` keeps of `earlier`.

    A list of its own replaces the allowlist. Only asking for every tool ends a rehearsal, since a caller who names
    a few tools means to allow less, and not to have them run for real.
    """
    kept = Restrictions(
        allowed_tools=earlier.allowed_tools if request.allowed_tools is None else None,
        rehearses=None if EVERY_TOOL in (request.allowed_tools or ()) else earlier.rehearses,
    )
    return None if kept == Restrictions() else kept


def restricted(request: RunInput, kept: Restrictions | None) -> RunInput:
    if kept and kept.allowed_tools is not None:
        request = request.model_copy(update={"allowed_tools": kept.allowed_tools, "inherits_tools": True})
    return request.model_copy(update={"rehearses": kept.rehearses}) if kept and kept.rehearses else request


def source(request: RunInput) -> Resumption | None:
    """What a retry or a fork has its transcript from. A turn that is begun anew still has the turns before it."""
    resumes = request.resumes
    return resumes if resumes and (resumes.after or not resumes.is_from_start) else None


def undo_request(above: RunInput, target: UndoTarget, *, agent: str, task: str, context: dict[str, Any]) -> RunInput:
    """An undo is counted with its run. It has no model, so `task` is only what a listing shows for it."""
    return RunInput(
        labels=above.labels, fixed_labels=above.fixed_labels, agent=agent, input=task, context=context, undo=target
    )


def as_attempt(undo: RunInput, number: int, *, retry_failed: bool) -> RunInput:
    """Return the request of an undo as that of its attempt with this number."""
    return undo.model_copy(update={"undo_attempt": number, "retries_failed": retry_failed})
