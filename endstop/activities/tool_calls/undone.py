"""The calls that an undo took back, in words for a model, which never sees a call's id or a run's."""

from contextlib import suppress

from pydantic_core import to_json

from endstop.activities.job import Job
from endstop.exceptions import RunNotFoundError
from endstop.records.effects import quote
from endstop.records.spec import UndoTarget
from endstop.runs.reading import effects

MOST_QUOTED = 200


async def quoted(job: Job, target: UndoTarget) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The target's undone calls, newest first, and the untrusted sources that their arguments may come from."""
    with suppress(RunNotFoundError):
        made = await effects.effects(job.host.journal, target.run_id, target.after, one_turn=True)
        undone = [each for each in reversed(made) if each.state == "undone"][:MOST_QUOTED]
        sources: list[str] = []
        for run_id in dict.fromkeys(each.run_id for each in undone):
            if not (target.after and run_id == target.run_id):  # A conversation knows what it has read itself.
                sources += (await job.host.final_trail(run_id)).untrusted
        calls = tuple(quote(each.tool, to_json(each.arguments).decode()) for each in undone)
        return calls, tuple(dict.fromkeys(sources))
    return (), ()
