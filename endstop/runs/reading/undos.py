"""What the attempts to undo a run have done, read from their journals.

Each attempt is a run with a numbered id. The next number is started only once the attempt before it has ended, and
Temporal starts an id only once. So no two attempts ever overlap, and each knows all that the earlier ones did.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from endstop.exceptions import RunNotFoundError
from endstop.records import events as on
from endstop.records.effects import EffectState
from endstop.records.ids import undo_id
from endstop.records.spec import UndoTarget

# A function that yields a run's events after a cursor, and raises `RunNotFoundError` if there is no such run.
Journals = Callable[[str, int], AsyncIterator[on.Event]]


@dataclass(frozen=True)
class Try:
    """What came of trying to undo one call. Unless it `may_have_run`, the tool's `undo` was never called."""

    state: EffectState
    detail: str
    may_have_run: bool


UNDER_WAY = Try("unknown", "Its undo began, and hasn't ended.", may_have_run=True)
CUT_OFF = Try("undo_failed", "Its undo was cut off, and may have taken effect.", may_have_run=True)


@dataclass
class Attempt:
    """`tries` is by call id. An attempt `is_stranger` if a caller gave its id to some other run."""

    tries: dict[str, Try] = field(default_factory=dict)
    has_ended: bool = False
    is_stranger: bool = False


async def attempts(journals: Journals, target: UndoTarget, *, before: int | None = None) -> list[Attempt]:
    """Return the attempts so far, or those `before` the one with this number, oldest first."""
    found: list[Attempt] = []
    with suppress(RunNotFoundError):
        while (number := len(found) + 1) != before:
            found.append(await _read(journals, undo_id(target.run_id, target.after, number)))
    return found


def latest_tries(made: Sequence[Attempt]) -> dict[str, Try]:
    """Return what stands for each call. A try that never began doesn't hide an earlier one that may have run."""
    standing: dict[str, Try] = {}
    for attempt in made:
        for call_id, tried in attempt.tries.items():
            if tried.may_have_run or not (call_id in standing and standing[call_id].may_have_run):
                standing[call_id] = tried
    return standing


def is_due(tried: Try | None, *, retry_failed: bool) -> bool:
    """Whether a new attempt takes up a call of which this came so far."""
    return tried is None or not tried.may_have_run or (retry_failed and tried.state != "undone")


async def _read(journals: Journals, id: str) -> Attempt:
    attempt = Attempt()
    async for event in journals(id, 0):
        match event:
            case on.UndoStarted():
                attempt.tries[event.call_id] = UNDER_WAY
            case on.UndoEnded():
                attempt.tries[event.call_id] = Try(event.state, event.detail, _may_have_run(event))
            case on.RunStarted() | on.MessageReceived():
                attempt.is_stranger = True
            case on.RunEnded():
                attempt.has_ended = True
                attempt.tries = {id: CUT_OFF if each is UNDER_WAY else each for id, each in attempt.tries.items()}
    return attempt


def _may_have_run(event: on.UndoEnded) -> bool:
    if event.may_have_run is not None:
        return event.may_have_run
    # Release 0.2.0 said it only in words. Once it had called an `undo`, a failure's detail began with the handler's
    # status in brackets, or ended in this sentence if the worker was lost.
    was_called = event.detail.startswith("[") or "The undo may have taken effect" in event.detail
    return event.state == "undone" or was_called
