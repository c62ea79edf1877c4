"""Bringing a run's family to a stop, so that it can be deleted.

Without force, nothing that a caller was told had been accepted may be cut short. A look at a conversation and its
termination are two requests, and a message can come between them. So the conversation is first closed, by a signal:
its history then puts the two in an order, and the loop refuses whichever came second.
"""

from contextlib import suppress
from functools import partial

from endstop.exceptions import ControlError, RunNotFoundError
from endstop.loop.versions import latest
from endstop.records import ids, signals
from endstop.records.result import RunStatus
from endstop.runs.deleting import family as families
from endstop.runs.deleting.family import Family, IsMeant
from endstop.runs.finding import summaries
from endstop.runs.handles.signalling import send_signal
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.patience import patiently
from endstop.runs.reading.reader import Reader, ReplayError, translated


async def stopped_family(reader: Reader, id: str, is_meant: IsMeant, *, force: bool) -> Family:
    """Terminate what is open of the run's family, and return the family. A run in flight takes `force`."""
    busy: list[str] = []
    while True:  # Until it is terminated, a run may start another below it.
        family = await families.survey(reader, id, is_meant)
        running = [member.at for member in family.members if member.is_open]
        if not force:
            await _close_or_refuse(reader, family, running)
        if not running:
            family.busy = busy
            return family
        for at in running:
            busy += [at.run_id] if at.description.raw_description.pending_activities else []
            # If another caller has deleted it meanwhile, a new run may have its id, and that one isn't meant.
            first = at.description.raw_info.first_run_id or None
            handle = reader.client.get_workflow_handle(at.run_id, first_execution_run_id=first)
            with suppress(RunNotFoundError), translated(at.run_id):
                await patiently(partial(handle.terminate, reason="deleted"))


async def check_nothing_began(reader: Reader, family: Family) -> None:
    """Refuse to go on if an undo or a retry has been started since the survey. It needs the run's history."""
    known = {member.at.run_id for member in family.members}
    of_turns = {id for member in family.members for id in member.turn_undos}
    undos = {*of_turns, *map(ids.undo_id, known), *filter(None, map(ids.next_undo_id, known))} - known
    undos -= {member.at.run_id for member in family.strangers}
    for id in sorted(undos | ({ids.retry_id(family.id)} - family.copies.keys() - family.unrelated)):
        with suppress(RunNotFoundError):
            at = await reader.describe(id)
            if id not in undos or await families.run_above(reader, at):
                raise ControlError(
                    f"Run {id!r} began while {family.id!r} was being deleted. The files and the memory are gone, but "
                    "the history is kept for it. Delete again once it has ended."
                )


async def copy_in_flight(reader: Reader, family: Family) -> str | None:
    """Return the id of a retry or a fork that may still have to read the run."""
    for copy, may_be_open in family.copies.items():
        with suppress(RunNotFoundError):
            if may_be_open and (await reader.describe(copy)).is_open:
                return copy
    return None


async def _close_or_refuse(reader: Reader, family: Family, running: list[Execution]) -> None:
    """A deletion that is refused must leave the conversation open, so every other check comes before the closing."""
    if copy := await copy_in_flight(reader, family):
        raise ControlError(
            f"Run {copy!r} is in flight, and reads run {family.id!r}. Wait for it, or delete with force."
        )
    for at, status in [(at, await _status_at_rest(reader, at)) for at in running]:
        if status.state == "idle":
            await _close(reader, at, status.cursor)


async def _status_at_rest(reader: Reader, at: Execution) -> RunStatus:
    """The only open run that is at rest is a conversation between turns. It is `ended` if it has been closed."""
    with suppress(ReplayError):
        status = await reader.status(at)
        is_conversation = (await summaries.summarise(at.description)).kind == "conversation"
        if status.state == "idle" or (status.state == "ended" and is_conversation):
            return status
    raise ControlError(f"Run {at.run_id!r} is in flight. Cancel it and wait for its end, or delete with force.")


async def _close(reader: Reader, at: Execution, cursor: int) -> None:
    rules = latest()
    with suppress(ReplayError):
        rules = (await reader.replay(at)).state.rules
    # A conversation on the loop of 0.2.0 knows only a plain close. It answers a message that came first, and then ends.
    knows_it = signals.CloseIfIdle.name in rules.controls
    with suppress(ControlError):  # It has ended, or takes no more signals. Its status says which.
        await send_signal(reader, at.run_id, signals.CloseIfIdle(cursor=cursor) if knows_it else signals.Close())
    status = await reader.status(await reader.describe(at.run_id))
    if status.state != "ended":
        raise ControlError(f"Conversation {at.run_id!r} was sent something just now, so it wasn't deleted. Try again.")
