"""Sending a steering message with an id only once, also to a run whose version knows no such ids."""

from endstop.exceptions import ControlError
from endstop.loop.versions import latest
from endstop.records.data import digest
from endstop.records.events import Steered
from endstop.runs.reading.executions import Execution
from endstop.runs.reading.reader import Reader
from endstop.workflows.view import EventPage, SteeringView


async def identity_if_unsent(reader: Reader, run_id: str, id: str, text: str) -> dict[str, str] | None:
    """Return the fields by which the signal carries `id`, or None if the run already has this message.

    A run knows a repeat by itself, but one that has ended takes no signal, so it is asked first. Versions 1 and 2
    refuse an `id`. There it goes in the token, by which the journal shows a message that was accepted before.
    """
    at = await reader.describe(run_id)
    view = await reader.read(at, SteeringView, "steering", id, include_pending_signals=True)
    token = f"steer-{digest(id)}"
    accepted = view.accepted if view.takes_ids else await _accepted_with(reader, at, token)
    if accepted is None:
        return {"id": id} if view.takes_ids else {"token": token}
    if accepted != digest(text):
        raise ControlError(latest().words.steer_id_taken.format(id=id))
    return None


async def _accepted_with(reader: Reader, at: Execution, token: str) -> str | None:
    cursor, page = 0, EventPage(more=True)
    while page.more:
        page = await reader.read(at, EventPage, "events", cursor, include_pending_signals=True)
        if page.earlier:
            page, cursor = await reader.events(at.run_id, cursor, at)
        elif page.events:
            cursor = page.events[-1].cursor
        for event in page.events:
            if isinstance(event, Steered) and event.token == token:
                return digest(event.text)
    return None
