"""How steps read runs on Temporal: from this process if the workflow is here, else by query."""

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from endstop.activities.temporal.weighing import weigh
from endstop.exceptions import DatabaseError, RunNotFoundError
from endstop.records import inheriting
from endstop.records.data import Data, digest, size
from endstop.records.events import Event
from endstop.records.messages import LaterMessage, Message
from endstop.records.outcomes import Inherited
from endstop.records.result import AgentResult
from endstop.records.spec import RunInput, Spec
from endstop.records.steps import Inherit, RunRef
from endstop.records.trail import Trail, TrailCall, TrailPage
from endstop.records.transcript import Position, Transcript
from endstop.runs.reading.cache import SizedCache
from endstop.runs.reading.past import Past
from endstop.runs.reading.patience import PASSING, UNANSWERED, patiently
from endstop.runs.reading.reader import Reader
from endstop.runs.starting import inheritance
from endstop.tools.pages import head
from endstop.workflows.carry import CarryPage, CarryRequest
from endstop.workflows.view import LOCAL_RUNS, PAGE_LIMIT, EventPage, TranscriptPage, first_page

D = TypeVar("D", bound=Data)
T = TypeVar("T")

CACHE_LIMIT = 64_000_000
# About what a call of a trail takes in memory, besides its arguments.
CALL_OVERHEAD = 500
# An agent's description is mostly schemas, which take about this multiple of their JSON.
SPEC_GROWTH = 8


@dataclass(frozen=True)
class RunCopy:
    """What this worker has fetched of a run whose workflow is elsewhere."""

    spec: Spec
    transcript: Transcript
    edition: int
    # What the transcript's messages take in memory.
    message_bytes: int = 0


class TemporalHost:
    def __init__(self, reader: Reader) -> None:
        self._reader, self._past = reader, Past(reader)
        self._cached: SizedCache[RunCopy] = SizedCache(CACHE_LIMIT)
        self._trails: SizedCache[TrailPage] = SizedCache(CACHE_LIMIT)

    async def conversation(self, run: RunRef, position: Position) -> tuple[Spec, Sequence[Message]]:
        if (
            (view := LOCAL_RUNS.get(run.uid))
            and (state := view.state).transcript.holds(position)
            and state.run.edition == run.edition
            and state.model
        ):
            return state.spec, state.transcript.messages[: position.length]
        if not (copy := self._cached.get(run.uid)) or copy.edition != run.edition:
            spec = await self._ask(run, Spec, "spec")
            copy = replace(copy, spec=spec, edition=run.edition) if copy else RunCopy(spec, Transcript(), run.edition)
        transcript, message_bytes, more = copy.transcript, copy.message_bytes, True
        # Fetch pages until the copy reaches the step's position. If the digest never matches, as after a deploy that
        # rewords a note, the last page ends the loop, and the workflow's own messages are used.
        while more and not transcript.holds(position):
            end = transcript.end
            page = await self._ask(run, TranscriptPage, "transcript", end.length, end.digest)
            transcript, more = (transcript if page.start else Transcript()).add(*page.messages), page.more
            message_bytes = (message_bytes if page.start else 0) + await weigh(page.messages)
        copy = replace(copy, transcript=transcript, message_bytes=message_bytes)
        self._cached.put(run.uid, copy, message_bytes + SPEC_GROWTH * (copy.spec.size + copy.spec.deferred_size))
        return copy.spec, transcript.messages[: position.length]

    async def _ask(self, run: RunRef, kind: type[D], name: str, *args: object) -> D:
        return await patiently(partial(self._reader.query, run.id, kind, name, *args), UNANSWERED)

    async def events(self, run: RunRef, after: int, through: int) -> Sequence[Event]:
        journal = view.journal if (view := LOCAL_RUNS.get(run.uid)) else []
        if journal and journal[0].cursor <= after + 1 and through <= journal[-1].cursor:
            return journal[after + 1 - journal[0].cursor : through + 1 - journal[0].cursor]
        events: list[Event] = []
        page = EventPage(more=True)
        while page.more and after < through:
            page, after = await _through_outages(partial(self._reader.events, run.id, after))
            events += page.events
        return [event for event in events if event.cursor <= through]

    async def inheritance(self, step: Inherit) -> Inherited:
        read = partial(inheritance.of_run, self._past, step.run_id, step.resumes)
        later: Sequence[LaterMessage] = ()
        if step.resumes and step.later_start is not None:
            later = await _through_outages(partial(inheritance.later_messages, self._past, step.resumes))
        page = _page(step, *await _through_outages(read), later[step.later_start :])
        if step.start:
            return page
        gathered = await _through_outages(partial(inheritance.gathered, self._past, step.resumes))
        return page.model_copy(update={"gathered": gathered})

    async def final_request(self, run_id: str) -> RunInput:
        execution = await _through_outages(partial(self._reader.describe, run_id))
        if execution.is_open:
            raise inheritance.still_open(run_id)
        state = (await _through_outages(partial(self._reader.replay, execution))).state
        request = state.request
        if request.after and not state.spec.settings.model:  # It ended before it learnt of its restrictions.
            kept = inheriting.restrictions(request, await self.final_request(request.after))
            return inheriting.restricted(request, kept)
        return request

    async def trail(self, run_id: str, uid: str = "", progress: int | None = None) -> TrailPage:
        if progress is not None and (view := LOCAL_RUNS.get(uid)) and view.state.progress >= progress:
            return view.trail(whole=True)
        page = self._trails.get(run_id) or TrailPage()
        calls, more = list(page.calls), True
        while more:
            ask = partial(self._reader.query, run_id, TrailPage, "trail", page.execution, len(calls))
            page = await patiently(ask, UNANSWERED)
            calls[page.start :], more = page.calls, page.more
        settled = tuple(calls[: page.settled])
        weight = sum(len(call.arguments) + CALL_OVERHEAD for call in settled)
        self._trails.put(run_id, page.model_copy(update={"calls": settled}), weight + CALL_OVERHEAD)
        return page.model_copy(update={"calls": tuple(calls)})

    async def final_trail(self, run_id: str) -> Trail:
        return (await _through_outages(partial(self._past.end, run_id))).trail

    def journal(self, run_id: str, after: int) -> AsyncIterator[Event]:
        return self._reader.journal(run_id, after)

    async def identity(self, run_id: str, after: int) -> RunRef:
        with suppress(RunNotFoundError):  # A turn that is undoing itself may have begun before all that is kept.
            return (await _through_outages(partial(self._past.outline, run_id, after))).run
        return (await _through_outages(partial(self._past.outline, run_id))).run

    async def result(self, run_id: str) -> AgentResult[Any]:
        return await self._reader.result(run_id)

    async def carry(self, run_id: str, request: CarryRequest) -> CarryPage:
        execution = await _through_outages(partial(self._reader.describe, run_id, request.execution))
        view = await _through_outages(partial(self._reader.replay, execution))
        whole = view.carried(request.execution)
        rest = whole[request.offset :]
        text = head(rest, PAGE_LIMIT)
        return CarryPage(text=text, more=len(text) < len(rest), whole=digest(whole))


async def _through_outages(read: Callable[[], Awaitable[T]]) -> T:
    """A run may come from one that only the archive still has. Nothing else makes a step wait for the database."""
    return await patiently(read, PASSING, also=(DatabaseError,))


def _page(step: Inherit, messages: Sequence[Message], inherited: Trail, later: Sequence[LaterMessage]) -> Inherited:
    """The messages come first, and the trail's calls and the `later` messages fill the room that is left."""
    calls = () if step.trail_start is None else (inherited.calls or ())[step.trail_start :]
    rest: list[Message | TrailCall | LaterMessage] = [*messages[step.start :], *calls, *later]
    page = first_page((item, size(item)) for item in rest)
    return Inherited(
        messages=tuple(item for item in page if not isinstance(item, TrailCall | LaterMessage)),
        later=tuple(item for item in page if isinstance(item, LaterMessage)),
        trail=tuple(item for item in page if isinstance(item, TrailCall)),
        more=len(page) < len(rest),
        untrusted=tuple(dict.fromkeys(inherited.untrusted)),
        trail_is_dropped=step.trail_start is not None and inherited.calls is None,
    )
