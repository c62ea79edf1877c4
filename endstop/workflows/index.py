"""What a run tells the server of itself, so that it can be listed, counted and found waiting with no replay.

The memo has it all, and passes through the payload codec. Search attributes, where they are registered, are plain
text, and let the server do the filtering.

A run has *news* for the database when an item was asked or settled, a turn ended, or its execution closes. It then
writes a new mark to its memo. No other workflow task would write the same one, so the mark shows which task the server
has committed, and also tells any worker whether the database is up to date.

Each write is billed, and most of a conversation's turns are one quick model call. So a conversation stays listed as
idle until something wakes it during that call. The worker does so if the call is slow (`Payload.slow_after`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from temporalio import workflow
from temporalio.common import RawValue, SearchAttributeKey, SearchAttributePair, TypedSearchAttributes

from endstop.loop import opening
from endstop.loop.state import State
from endstop.records.data import Data, added, size
from endstop.records.events import Asked, Decided, TurnEnded
from endstop.records.models import DISPATCH
from endstop.records.result import Pending, RunState, RunStatus
from endstop.records.spec import UNREACHED, RunInput
from endstop.records.usage import Usage
from endstop.workflows.view import RunView
from endstop.workflows.wire import pack

AGENT = SearchAttributeKey.for_keyword("EndstopAgent")
STATE = SearchAttributeKey.for_keyword("EndstopState")
ENDING = SearchAttributeKey.for_keyword("EndstopEnding")
LABELS: SearchAttributeKey[Sequence[str]] = SearchAttributeKey.for_keyword_list("EndstopLabels")
MEMO = "endstop"
NEWSWORTHY = (Asked, Decided, TurnEnded)

# A listing tells only these kinds apart. Every other is a "run" there.
Kind = Literal["run", "conversation", "undo"]


class Registered(NamedTuple):
    """Which search attributes a namespace has. One that was set up for the first release lacks the labels'."""

    states: bool
    labels: bool


class Awaited(Data):
    pending: Pending
    asked_at: datetime | None = None
    expires_at: datetime | None = None


class Entry(Data):
    """The memo. A run of the first release has only the first three fields.

    `usage` includes the sub-agents that have ended, and `delegated` is their part of it. `awaited` is None if the
    items are too large to be kept here. `database` is the id of the one that keeps the run, and `news` its last mark.
    """

    agent: str = ""
    state: RunState = added("running")
    ending: str | None = added(None)
    kind: Kind = added("run")
    is_rehearsal: bool = added(False)
    labels: dict[str, str] = added({})
    usage: Usage | None = added(None)
    delegated: Usage = added(Usage())
    awaited: tuple[Awaited, ...] | None = added(None)
    database: str = added("")
    news: str = added("")
    billed_as: dict[str, str] | None = added(None)
    fixed_labels: dict[str, str] | None = added(None)

    def is_of_another_database(self, own: str) -> bool:
        return self.database not in ("", UNREACHED, own)


@dataclass(frozen=True, eq=False)
class News:
    """The events of `view` through `cursor` are committed if the memo has this `mark`.

    If it `is_last` in its execution, the view changes no more. A run that has then ended has its `result`.
    """

    execution: str
    mark: str
    view: RunView
    cursor: int
    is_last: bool
    result: RawValue | None = None


def is_mark_of(mark: str, execution: str) -> bool:
    """An execution begins with the memo of the one before it."""
    return mark.startswith(execution[-12:])


def read_mark(mark: str) -> tuple[int, float]:
    """Return the cursor that a mark's news reaches, and its time in seconds."""
    _, cursor, nanoseconds, *_ = mark.split()
    return int(cursor), int(nanoseconds) / 1e9


def memo_at_start(request: RunInput) -> dict[str, RawValue]:
    return {MEMO: pack(first_entry(request))}


def first_entry(request: RunInput) -> Entry:
    kind: Kind = request.kind if request.kind == "conversation" or request.kind == "undo" else "run"
    return Entry(
        agent=request.agent[:64],
        kind=kind,
        is_rehearsal=request.rehearses is not None,
        labels=request.labels,
        billed_as=request.billed_as,
        fixed_labels=request.fixed_labels,
    )


def attributes_at_start(request: RunInput, registered: Registered) -> TypedSearchAttributes | None:
    """Given with the start, they save an upsert, and a run is found before any worker has seen it."""
    if not registered.states:
        return None
    labels = [SearchAttributePair(LABELS, terms(request.labels))] if registered.labels else []
    return TypedSearchAttributes(
        [SearchAttributePair(AGENT, request.agent), SearchAttributePair(STATE, "running"), *labels]
    )


def terms(labels: Mapping[str, str]) -> list[str]:
    """Never empty: a run that lacks the attribute has to be read by every search for a label."""
    return [f"{name}={value}" for name, value in labels.items()] or ["none"]


def may_go_unlisted(state: State) -> bool:
    """Whether all that is under way is the first model call of a turn that may be over when that is."""
    chat, model = state.chat, state.losses.calling
    if not (state.rules.lists_turns_late and chat.answered and model and state.spent.llm_calls == 1):
        return False
    # A dispatched call may wait long for a worker, and hooks have woken the run already.
    return not (model.startswith(f"{DISPATCH}/") or state.spec.has_hooks or chat.queue or state.ending)


def _turn_waits_to_start(state: State) -> bool:
    """That may take as long as an outage. The tuning is known from the turn before."""
    known = state.chat.last_spec
    return bool(state.rules.lists_turns_late and known and known.settings.model and opening.is_held_up(state))


class Index:
    """Each write is an event in the history, so there is one only for news."""

    def __init__(self) -> None:
        info = workflow.info()
        self._state = info.typed_search_attributes.get(STATE)
        self._written_at = workflow.time()
        self._usage = Usage()
        # What an earlier execution awaited may have been settled since it wrote.
        self._awaited: object = None if info.continued_run_id else ()
        self._mark, self._marked_at, self._events_seen = "no news", 0, 0
        self._is_turn_unlisted = False

    def update(self, view: RunView, status: RunStatus, *, is_last: bool = False) -> News | None:
        """Return the news for the database, if there is any."""
        state, news = view.state, self._news(view, is_last)
        if not (state.model or status.ending or news or _turn_waits_to_start(state)):
            return None  # The worker's tuning isn't known yet.
        was_unlisted, begins_turn = self._is_turn_unlisted, self._state == "idle" and status.state == "running"
        self._is_turn_unlisted = begins_turn and not (was_unlisted or news) and may_go_unlisted(state)
        if self._is_turn_unlisted:
            return None
        # Upserting an attribute that isn't registered would fail the workflow task for ever.
        is_searchable = state.spec.tuning.searchable or bool(workflow.info().typed_search_attributes.get(AGENT))
        has_moved, self._state = status.state != self._state, status.state
        if has_moved and is_searchable:
            _set_attributes(state, status)
        if state.rules.lists_details:
            if begins_turn and is_searchable and state.rules.lists_turns_late:
                # The memo has all that the earlier turns used, so this one's usage can wait as a new run's does.
                has_moved, was_unlisted, self._written_at = False, False, state.now
            self._update_memo(view, status, has_moved or was_unlisted, is_searchable, has_news=news is not None)
        elif has_moved and not is_searchable:
            entry = Entry(agent=state.request.agent[:64], state=status.state, ending=status.ending)
            workflow.upsert_memo({MEMO: pack(entry)})
        return news

    def _news(self, view: RunView, is_last: bool) -> News | None:
        state = view.state
        if not (state.rules.marks_news and state.spec.tuning.database):
            return None
        events, self._events_seen = view.journal[self._events_seen :], len(view.journal)
        # Whatever wakes an idle conversation is news, so that the archive can tell a reader that it has all there is.
        has_stirred = state.stage == "idle" and (events or workflow.time_ns() != self._marked_at)
        if not (is_last or has_stirred or any(isinstance(each, NEWSWORTHY) for each in events)):
            return None
        execution, cursor, self._marked_at = workflow.info().run_id, state.journal.cursor, workflow.time_ns()
        self._mark = f"{execution[-12:]} {cursor} {self._marked_at}{' last' if is_last else ''}"
        return News(execution, self._mark, view, cursor, is_last)

    def _update_memo(
        self, view: RunView, status: RunStatus, has_moved: bool, is_searchable: bool, *, has_news: bool
    ) -> None:
        state = view.state
        asks, usage = state.people.asks, state.chat.total_usage + state.spent.usage
        awaited = asks and ([ask.pending for ask in asks], state.people.inbox, state.chat.queue)
        is_due = has_moved or state.now >= self._written_at + state.rules.list_usage_every
        must_tell = has_news or (has_moved and (bool(status.ending) or not is_searchable))
        if not (must_tell or awaited != self._awaited or (is_due and usage != self._usage)):
            return
        self._awaited, self._usage, self._written_at = awaited, usage, state.now
        told: dict[str, object] = {
            "state": status.state,
            "ending": status.ending,
            "usage": usage,
            "delegated": state.chat.total_delegated + state.spent.delegated,
            "awaited": _awaited(view),
        }
        if database := state.spec.tuning.database:
            told |= {"database": database, "news": self._mark if state.rules.marks_news else ""}
        workflow.upsert_memo({MEMO: pack(first_entry(state.request).model_copy(update=told))})


def _set_attributes(state: State, status: RunStatus) -> None:
    updates = [AGENT.value_set(state.request.agent[:64]), STATE.value_set(status.state)]
    if status.ending:
        updates.append(ENDING.value_set(status.ending))
    lacks_labels = state.spec.tuning.labels_searchable and not workflow.info().typed_search_attributes.get(LABELS)
    labels = [LABELS.value_set(terms(state.request.labels))] if lacks_labels else []
    workflow.upsert_search_attributes([*updates, *labels])


def _awaited(view: RunView) -> tuple[Awaited, ...] | None:
    page = view.pending()
    if page.more or size(page) > view.state.rules.largest_listed_items:
        return None
    # A decision that awaits a worker is no news for the memo, so it would stay there after it was refused.
    items = [pending.model_copy(update={"decision": None}) for pending in page.items]
    return tuple(
        Awaited(pending=pending, asked_at=_time(ask.asked_at), expires_at=pending.expires_at)
        for pending, ask in zip(items, view.state.people.asks, strict=True)
    )


def _time(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)
