"""Beginning an undo from a client: the first attempt, or one that goes on with what the earlier ones left."""

from datetime import timedelta
from functools import partial

from endstop.database import Database
from endstop.exceptions import ControlError
from endstop.records.spec import RunInput
from endstop.runs.reading import effects
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.past import Place
from endstop.runs.reading.reader import Reader
from endstop.runs.starting import retry_fork
from endstop.runs.starting.launcher import Launcher

# By then an undo has mostly ended, and has come into the archive with no replay.
LEFT_TO_ITS_WORKER = timedelta(seconds=30)


async def begin(reader: Reader, launcher: Launcher, request: RunInput, origin: Place, *, retry_failed: bool) -> str:
    """Return the id of the attempt to wait for, which may be one that is under way, or the last if nothing is left.

    `request` is that of the first attempt, and `origin` is the place of the run to be undone.
    """
    assert request.undo
    if reader.database and request.undo.after:
        # A conversation can outlive the history of a turn's undo. Then only the archive knows that there was one.
        await reader.database.check()
    number = await effects.attempt_to_await(reader.journal, request.undo, retry_failed=retry_failed)
    await launcher.begin(new := retry_fork.undo_attempt(request, number, retry_failed=retry_failed), origin)
    if reader.database and request.undo.after:
        await _note(reader.database, await reader.describe(new.id))
    if retry_failed and (at := await reader.describe(new.id)).is_open:
        state = (await reader.replay(at)).state
        if not (state.request.retries_failed or state.ending):
            raise ControlError(f"The undo {new.id!r} is under way without retry_failed. Ask again once it has ended.")
    return new.id


async def _note(database: Database, undo: Execution) -> None:
    """A conversation's effects are read with one look at the database for all its undos, which must find this one."""
    from endstop.runs.archiving import backlog

    missed = backlog.Missed(undo.id, undo.run_id, undo.description.start_time)
    await database.write(partial(backlog.add, missed=[missed], wait=LEFT_TO_ITS_WORKER))
