"""Which runs are wanted.

Search attributes let the server narrow a listing, but not every run has them. So each row is also checked here.
"""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, get_args

from endstop.exceptions import ConfigError
from endstop.records.errors import AgentError
from endstop.records.labels import check_labels
from endstop.records.result import RunState
from endstop.runs.finding.summaries import RunSummary
from endstop.tools.base import check_name
from endstop.workflows.index import AGENT, ENDING, LABELS, STATE, Registered, terms
from endstop.workflows.wire import WORKFLOW

ENDINGS = ("success", *(kind.model_fields["category"].default for kind in get_args(get_args(AgentError)[0])))
# Somebody asked for a cancel, as a user does who stops an answer.
NO_FAILURES = ("success", "cancelled")

# An open workflow is running, or Temporal has paused it. An older server would refuse a query that named 'Paused'.
ENDED = "('Completed', 'Failed', 'Canceled', 'Terminated', 'TimedOut')"
CLOSED = ENDED.replace(")", ", 'ContinuedAsNew')")

# The years that Temporal can compare.
EARLIEST = datetime(1970, 1, 2, tzinfo=UTC)
LATEST = datetime(2200, 1, 1, tzinfo=UTC)
LONGEST_PREFIX = 1_000

# A label with any other character can't be quoted safely on every server. It is left out of the query, and is only
# compared here.
SAFE_IN_QUERY = re.compile(r"[A-Za-z0-9_.@:/=-]+")
SAFE_OF_ID = re.compile(r"[A-Za-z0-9_.@:/=~-]{0,200}")


class Searchable(NamedTuple):
    """What a query can rely on. Before `labelled_before`, each run with the agent's attribute has the labels' too."""

    registered: Registered
    labelled_before: datetime | None


@dataclass(frozen=True)
class Filter:
    """Which runs are wanted. `states` is for those that are in any of several.

    Only the database can judge `failed` and `turn_ending`, so `takes` leaves them out.
    """

    agents: frozenset[str] | None = None
    state: str | None = None
    ending: str | None = None
    labels: Mapping[str, str] | None = None
    since: datetime | None = None
    until: datetime | None = None
    top_level: bool = False
    _: KW_ONLY
    states: tuple[str, ...] = ()
    id_prefix: str | None = None
    failed: bool = False
    turn_ending: str | None = None

    # A listing sets the rest itself. They say which executions it reads, and a query may give more than they ask for.
    is_closed: bool = False
    started_through: datetime | None = None
    closed_through: datetime | None = None
    # The executions that have continued as new since this time are read too.
    continued_since: datetime | None = None
    # The ids of all the open conversations that have the wanted turns, if those are known.
    open_with_turns: frozenset[str] | None = None

    def __post_init__(self) -> None:
        check_filters(self.state, self.ending)
        check_filters(None, self.turn_ending)
        prefix = self.id_prefix
        if prefix is not None and not (
            isinstance(prefix, str) and prefix.isprintable() and 0 < len(prefix) <= LONGEST_PREFIX
        ):
            raise ConfigError(
                f"The start of an id is 1 to {LONGEST_PREFIX:,} printable characters, not {prefix!r:.80}."
            )
        if not isinstance(self.failed, bool):
            raise ConfigError(f"failed is True or False, not {self.failed!r:.80}.")
        check_labels(self.labels)
        for agent in self.agents or ():
            check_name(agent, "An agent")
        for name, time in (("since", self.since), ("until", self.until)):
            if time is not None and not (isinstance(time, datetime) and time.utcoffset() is not None):
                raise ConfigError(f"{name} is a datetime with a time zone, as in datetime.now(UTC), not {time!r:.80}.")

    @property
    def kind(self) -> Hashable:
        """Filters of one kind can share a query, since none of them lifts a condition that the others have."""
        has = (
            self.agents is not None,
            bool(self.label_terms),
            self.since is not None,
            self.continued_since is not None,
        )
        bounds = (self.until, self.is_closed, self.started_through, self.closed_through)
        return self.state, self.states, self.ending, self.id_prefix, _by_turns(self), bounds, has

    @property
    def takes_ended(self) -> bool:
        return self.state in (None, "ended") and (not self.states or "ended" in self.states)

    @property
    def is_by_turns(self) -> bool:
        return self.failed or self.turn_ending is not None

    @property
    def label_terms(self) -> tuple[str, ...]:
        """The labels that a query can name."""
        return tuple(sorted(filter(SAFE_IN_QUERY.fullmatch, terms(self.labels)))) if self.labels else ()

    def takes(self, run: RunSummary) -> bool:
        return (
            (self.agents is None or run.agent in self.agents)
            and run.id.startswith(self.id_prefix or "")
            and self.state in (None, run.state)
            and (not self.states or run.state in self.states)
            and self.ending in (None, run.ending)
            and (self.labels or {}).items() <= run.labels.items()
            and (self.since is None or self.since <= run.started_at)
            and (self.until is None or run.started_at < self.until)
            and not (self.top_level and (run.parent_id or run.kind == "undo"))
        )


def query(wanted: Sequence[Filter], searchable: Searchable) -> str:
    """Return a query for all the runs that any of these filters takes, and maybe others. They are of one `kind`."""
    first, parts = wanted[0], [f"WorkflowType = '{WORKFLOW}'"]
    if first.continued_since:
        since = time_text(min(each.continued_since for each in wanted if each.continued_since))
        parts.append(f"(ExecutionStatus != 'ContinuedAsNew' OR CloseTime > '{since}')")
    else:
        parts.append("ExecutionStatus != 'ContinuedAsNew'")
    if first.is_closed:
        parts.append(f"ExecutionStatus IN {CLOSED}")
    for name, through in (("StartTime", first.started_through), ("CloseTime", first.closed_through)):
        if through:  # Temporal may keep nanoseconds, which our times have lost.
            parts.append(f"{name} < '{time_text(through + timedelta(microseconds=1))}'")
    if first.id_prefix and (safe := SAFE_OF_ID.match(first.id_prefix)) and safe[0]:
        parts.append(f"WorkflowId STARTS_WITH '{safe[0]}'")
    if by_turns := _by_turns(first, has_endings=searchable.registered.states):
        parts.append(by_turns)
    if first.state or first.states or first.ending:
        parts.append(f"ExecutionStatus {'IN' if first.ending or first.state == 'ended' else 'NOT IN'} {ENDED}")
    if first.since:
        parts.append(f"StartTime >= '{time_text(min(each.since for each in wanted if each.since))}'")
    if first.until:
        parts.append(f"StartTime <= '{time_text(first.until)}'")
    if searchable.registered.states:
        agents = {agent for each in wanted for agent in each.agents or ()}
        states = first.states if first.state in (None, "ended") else [str(first.state)]
        for key, values in ((AGENT, agents), (STATE, states), (ENDING, first.ending and [first.ending])):
            if values:  # A run that began before the attribute was registered lacks it.
                parts.append(f"({key.name} IN ({', '.join(map(repr, sorted(values)))}) OR {key.name} IS NULL)")
    if searchable.registered.labels and first.label_terms:
        having = {" AND ".join(f"{LABELS.name} = '{term}'" for term in each.label_terms) for each in wanted}
        choices = [*sorted(having), *_lacking_labels(searchable.labelled_before)]
        parts.append(f"({' OR '.join(f'({choice})' for choice in choices)})")
    return " AND ".join(parts)


def _by_turns(wanted: Filter, *, has_endings: bool = False) -> str | None:
    """Return a condition for all that the database can't list by itself: the open conversations, and new failures."""
    ids = wanted.open_with_turns
    if ids is None or not all(map(SAFE_OF_ID.fullmatch, ids)):
        return None
    named = f"WorkflowId IN ({', '.join(map(repr, sorted(ids) or [' ']))})"
    if wanted.turn_ending:
        return named
    no_success = f" AND ({ENDING.name} != 'success' OR {ENDING.name} IS NULL)" if has_endings else ""
    return f"({named} OR (ExecutionStatus IN {ENDED}{no_success}))"


def lacking_only_labels(before: datetime) -> str:
    """Return a query for the runs that began before this time with the attribute of the agent and not of the labels."""
    return f"{AGENT.name} IS NOT NULL AND {LABELS.name} IS NULL AND ExecutionTime < '{time_text(before)}'"


def _lacking_labels(labelled_before: datetime | None) -> list[str]:
    """Conditions that together find each run that lacks the labels' attribute, and may have labels in its memo.

    On PostgreSQL no index says which rows lack a list, so to ask just that reads the whole table. The agent and the
    time have indexes that do as well, once `lacking_only_labels` has found no older run.
    """
    if labelled_before is None:
        return [f"{LABELS.name} IS NULL"]
    return [f"{AGENT.name} IS NULL", f"{LABELS.name} IS NULL AND ExecutionTime >= '{time_text(labelled_before)}'"]


def only(agent: str | None) -> frozenset[str] | None:
    return None if agent is None else frozenset([check_name(agent, "An agent")])


def check_filters(state: str | None, ending: str | None) -> None:
    if state in ENDINGS:
        raise ConfigError(f"{state!r} is an ending, and not a state. Filter by ending.")
    for what, given, known in (("state", state, get_args(RunState)), ("ending", ending, ENDINGS)):
        if given is not None and given not in known:
            raise ConfigError(f"There is no {what} {given!r}. There are: {', '.join(known)}.")


def within_range(time: datetime) -> datetime:
    return min(max(time, EARLIEST), LATEST).astimezone(UTC)


def time_text(time: datetime) -> str:
    """Write a time for a query."""
    return within_range(time).isoformat().replace("+00:00", "Z")
