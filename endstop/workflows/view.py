"""What can be read of a run. Queries and local replays both answer from here, a page at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any, Literal, Self, TypeVar
from weakref import WeakValueDictionary

from pydantic_core import to_json

from endstop import forks
from endstop.loop import asks, closing, control, conversation, core, limits, opening, quota_waits, rulings, trail, waits
from endstop.loop.groups import GROUPS
from endstop.loop.slots import is_idle
from endstop.loop.state import State
from endstop.records.data import Data, size
from endstop.records.errors import AgentError, ending_of
from endstop.records.events import Event, ModelReplied
from endstop.records.ids import nested_id
from endstop.records.limits import PROMPT_LIMIT
from endstop.records.messages import Message
from endstop.records.result import AgentResult, Pending, RunState, RunStatus
from endstop.records.spec import Spec
from endstop.records.trail import Trail, TrailPage
from endstop.records.transcript import Position
from endstop.workflows.marks import Marks
from endstop.workflows.wire import validator

T = TypeVar("T")

PAGE_LIMIT = PROMPT_LIMIT
# How many of the unread messages are shown with an item.
MOST_MESSAGES = 20


class Generation(Data):
    """An execution that continued as new, and the cursor of its last event."""

    execution: str
    through: int


class EventPage(Data):
    """If the events asked for are in an earlier execution, there are none here and `earlier` names it."""

    events: tuple[Event, ...] = ()
    more: bool = False
    earlier: Generation | None = None


class TranscriptPage(Data):
    """`start` is 0, not the position asked for, if the transcript no longer begins that way."""

    start: int
    messages: tuple[Message, ...]
    end: Position
    more: bool


class PendingPage(Data):
    items: tuple[Pending, ...]
    more: bool


class ItemView(Data):
    """One item: `pending` while it is open. If the run defers to its parent, that has it as `id_in_parent`."""

    pending: Pending | None = None
    is_settled: bool = False
    parent_id: str | None = None
    id_in_parent: str = ""


class SteeringView(Data):
    """`accepted` is the digest of the text that the run took under an id, if it `takes_ids` and took one."""

    takes_ids: bool
    accepted: str | None = None


class MessageView(Data):
    """Where a conversation's message stands. Its turn's events come `after` one cursor, and go `through` another.

    `turn` is the id of the message that began a running turn, which `is_alone` if no other message waits. `result` is
    here only while it is recent.
    """

    stage: Literal["unknown", "refused", "queued", "running", "ended"]
    reason: str = ""
    turn: str = ""
    after: int = 0
    through: int = 0
    result: AgentResult[Any] | None = None
    is_alone: bool = False


@dataclass
class RunView:
    """A run's state, and the events of its current execution."""

    state: State
    generations: tuple[Generation, ...] = ()
    journal: list[Event] = field(default_factory=list)
    marks: Marks | None = None

    @property
    def earlier_through(self) -> int:
        """The cursor of the last event of the executions before this one."""
        return self.generations[-1].through if self.generations else 0

    def learn(self, fact: core.Fact, now: float) -> None:
        self._become(core.apply(self.state, fact, now))

    def cut_short(self, error: AgentError) -> None:
        self._become(closing.cut_short(self.state, error))

    def status(self) -> RunStatus:
        state, ending = self.state, self.state.ending
        final = None
        if state.kind == "conversation":
            final = conversation.last_result(state).ending if state.stage == "idle" and state.chat.is_closed else None
        elif ending and "announce" not in ending.duties:
            final = ending_of(ending.error)
        retry_at = None if ending else state.retries.retry_at
        waiting_for = state.retries.waiting_for if retry_at or opening.is_held_up(state) else None
        if state.funds.need and not ending:
            waiting_for = state.words.waiting_for_share
        return RunStatus(
            id=state.run.id,
            agent=state.run.agent,
            state="ended" if final else _doing(state),
            ending=final,
            model=state.model,
            step=state.spent.llm_calls,
            usage=state.chat.total_usage if state.stage == "idle" else state.spent.usage,
            budget=state.budget if state.model else None,
            awaiting=tuple(ask.pending.id for ask in state.people.asks),
            cursor=state.journal.cursor,
            waiting_for=quota_waits.awaited(state) or waiting_for,
            retry_at=datetime.fromtimestamp(retry_at, UTC) if retry_at else None,
            waits=waits.open_waits(state),
        )

    def message(self, id: str) -> MessageView:
        chat = self.state.chat
        if id in chat.in_turn:
            is_alone = not conversation.waiting(self.state)
            return MessageView(stage="running", turn=self.state.run.turn, after=chat.began_after, is_alone=is_alone)
        if any(each.id == id for each in conversation.waiting(self.state)):
            return MessageView(stage="queued")
        for known, after, through in reversed(chat.answered):
            if known == id:
                return MessageView(stage="ended", after=after, through=through, result=dict(chat.results).get(through))
        reason = dict(chat.refused).get(id)
        return MessageView(stage="refused", reason=reason) if reason else MessageView(stage="unknown")

    def pending(self, start: int = 0) -> PendingPage:
        state = self.state
        unread = [*state.people.inbox, *(each.input for each in state.chat.queue)][-MOST_MESSAGES:]
        messages = tuple(map(state.brief, unread))
        items = [ask.shown.model_copy(update={"messages": messages}) for ask in state.people.asks[start:]]
        page = first_page((item, size(item)) for item in items)
        return PendingPage(items=page, more=len(page) < len(items))

    def item(self, id: str) -> ItemView:
        if not (item := self.state.open_item(id)):
            return ItemView(is_settled=id in dict(self.state.people.settled))
        if not (asks.defers(self.state) and (parent := self.state.request.parent)):
            return ItemView(pending=item.shown)
        return ItemView(pending=item.shown, parent_id=parent.run_id, id_in_parent=nested_id(parent.call_id, id))

    def steering(self, id: str) -> SteeringView:
        return SteeringView(takes_ids=self.state.rules.takes_steer_ids, accepted=control.steered_as(self.state, id))

    def events(self, after: int = 0) -> EventPage:
        if earlier := next((each for each in self.generations if after < each.through), None):
            return EventPage(earlier=earlier, more=True)
        skipped = max(0, after - (self.state.journal.cursor - len(self.journal)))
        page = first_page((event, size(event)) for event in islice(self.journal, skipped, None))
        return EventPage(events=page, more=skipped + len(page) < len(self.journal))

    def transcript(self, length: int = 0, digest: str = "") -> TranscriptPage:
        transcript = self.state.transcript
        start = length if transcript.holds(Position(length=length, digest=digest)) else 0
        page = first_page(zip(transcript.messages[start:], transcript.sizes[start:], strict=True))
        end = Position(length=start + len(page), digest=transcript.digests[start + len(page)])
        return TranscriptPage(start=start, messages=page, end=end, more=end.length < len(transcript))

    def trail(self, start: int = 0, *, whole: bool = False) -> TrailPage:
        """A reader in this process takes the `whole`, which no query's reply could hold."""
        state, rest = self.state, trail.calls_so_far(self.state)[start:]
        calls = rest if whole else first_page((call, size(call)) for call in rest)
        return TrailPage.model_construct(
            start=start,
            calls=calls,
            more=len(calls) < len(rest),
            settled=len(state.conduct.trail),
            parent=state.request.parent.run_id if state.request.parent else None,
            is_dropped=state.conduct.trail_is_dropped,
        )

    def whole_trail(self) -> Trail:
        return trail.whole(self.state)

    def spec(self) -> Spec:
        return self.state.spec

    def carried(self, execution: str) -> str:
        """As JSON, for the execution that follows `execution`."""
        generations = self.generations
        if self.journal:
            generations += (Generation(execution=execution, through=self.state.journal.cursor),)
        return to_json(self.as_data() | {"generations": generations}).decode()

    def as_data(self) -> dict[str, Any]:
        """All but the journal and the marks."""
        flat = dict(vars(self.state))
        for name in GROUPS.values():
            flat |= vars(flat.pop(name))
        return {"state": flat | {"events": ()}, "generations": self.generations}

    @classmethod
    def restored(cls, carried: dict[str, Any]) -> Self:
        """From what `carried` wrote, on this release or an earlier one."""
        # Each group takes its own fields, and ignores the rest.
        grouped = carried["state"] | dict.fromkeys(GROUPS.values(), carried["state"])
        generations = tuple(map(Generation.model_validate, carried["generations"]))
        state = validator(State).validate_python(grouped)
        return cls(state if "trail" in carried["state"] else trail.from_transcript(state), generations)

    def _become(self, state: State) -> None:
        if self.marks:
            self.marks.note(state)
        events = state.journal.events
        if not self.state.rules.marks_users_text and self.state.spec.writes_drafts:
            events = tuple(map(_as_draft, events))
        self.state = state
        self.journal += events


# The runs whose workflows are in this process, by uid. Their activities here need no query to read them.
LOCAL_RUNS: WeakValueDictionary[str, RunView] = WeakValueDictionary()
forks.in_child(LOCAL_RUNS.clear)


def _as_draft(event: Event) -> Event:
    """An older version of the loop can't change its events, but its drafts must be kept from the user all the same."""
    return event.model_copy(update={"is_draft": True}) if isinstance(event, ModelReplied) else event


def _doing(state: State) -> RunState:
    if state.people.paused:
        return "paused"
    if any(ask.pending.kind != "question" for ask in state.people.asks):
        return "needs_approval"
    if state.people.asks:
        return "needs_input"
    if state.stage == "idle":
        return "idle"
    is_held = limits.only_awaits_more(state) or quota_waits.awaited(state)
    return "waiting" if is_held or is_idle(state.slots, rulings.held_back(state)) else "running"


def first_page(sized: Iterable[tuple[T, int]]) -> tuple[T, ...]:
    """As many as fit a query's reply. One always does, since each once came in a payload."""
    page: list[T] = []
    room = PAGE_LIMIT
    for item, item_size in sized:
        room -= item_size
        if room < 0 and page:
            break
        page.append(item)
    return tuple(page)
