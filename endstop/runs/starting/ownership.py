"""What a start does when its id is in use.

Starting twice with one id gives one run, so that a caller can repeat a start whose answer it never got. But all callers
share one space of ids, and a caller must never be handed the run of another agent or another tenant as its own.
The input may differ, since a repeated request often has a new timestamp or the like in it.
"""

from collections.abc import Mapping

from endstop.exceptions import ConfigError, RunNotFoundError
from endstop.records.spec import EVERY_TOOL, RunInput
from endstop.runs.finding import summaries
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import ForeignWorkflowError, Reader
from endstop.runs.starting.new_run import NewRun
from endstop.workflows.index import Entry, first_entry

KINDS = {"run": "a plain run", "conversation": "a conversation", "undo": "an undo"}


async def find_own_run(reader: Reader, new: NewRun) -> Execution | None:
    """Return the run that has this id already, or None if the id is free. Raise a `ConfigError` if it is another's."""
    try:
        found = await reader.describe(new.id, needs_archive=False)  # No run waits for the database.
    except ForeignWorkflowError as error:
        raise ConfigError(f"{error} Use another id.") from None
    except RunNotFoundError:
        return None
    await reader.check_codec(found)  # Its labels can't be read otherwise, and nothing may reach it as plain text.
    (run, entry, _), request = await summaries.read(found.description), new.request
    # The id of a retry or an undo follows from its run's, so its caller can't choose another.
    advice = "Delete that run first." if request.kind in ("retry", "undo") else "Use another id."
    if fault := _other_owner(run.agent, run.labels, request.agent, request.labels):
        raise ConfigError(f"The id {new.id!r} is taken by a run {fault}. {advice}")
    # A run that is sent a message and isn't a conversation refuses that message itself.
    if (kind := first_entry(request).kind) not in (run.kind, "conversation"):
        raise ConfigError(f"The id {new.id!r} is taken by {KINDS[run.kind]}, and this would be {KINDS[kind]}.")
    if request.kind == "retry" and (await reader.replay(found)).state.request.resumes != request.resumes:
        raise ConfigError(f"The id {new.id!r} is taken by a run that isn't this retry. Fork the run, or follow it up.")
    if request.kind == "fork" and _forked_run((await reader.replay(found)).state.request) != _forked_run(request):
        raise ConfigError(f"The id {new.id!r} is taken by a run that isn't a fork of this one. {advice}")
    if entry.is_rehearsal and not request.rehearses and not await _is_same_follow_up(reader, found, request):
        raise ConfigError(f"The id {new.id!r} is taken by a rehearsal, whose tools had no effects. {advice}")
    return found


async def _is_same_follow_up(reader: Reader, found: Execution, request: RunInput) -> bool:
    """A follow-up of a rehearsal is one too, although its caller didn't ask for that."""
    if request.kind != "follow_up" or EVERY_TOOL in (request.allowed_tools or ()):
        return False
    return (await reader.replay(found)).state.request.after == request.after


def _forked_run(request: RunInput) -> tuple[str, int] | None:
    return (request.resumes.run_id, request.resumes.after) if request.resumes and request.kind == "fork" else None


def check_own_schedule(found: Entry, new: NewRun, tenant_label: str) -> None:
    """Raise a `ConfigError` unless `new` may replace the schedule that has its id.

    Changing a schedule may change its labels, so only the label that names the tenant has to agree. That one can't be
    left out either, or the next change could give the schedule to anyone.
    """
    tenant = {tenant_label: new.request.labels.get(tenant_label, "")}
    if fault := _other_owner(found.agent, found.labels, new.request.agent, tenant):
        raise ConfigError(f"The id {new.id!r} is taken by a schedule {fault}. Use another id.")


def _other_owner(its_agent: str, its_labels: Mapping[str, str], agent: str, labels: Mapping[str, str]) -> str | None:
    """How a run or a schedule shows that it is another's, if it does."""
    # A run that was started from another language has no memo, and so no known agent, until a worker has seen it.
    if its_agent not in ("", agent):
        return f"of agent {its_agent!r}"
    differing = (name for name, value in labels.items() if its_labels.get(name, value) != value)
    return next((f"whose label {name!r} differs" for name in differing), None)
