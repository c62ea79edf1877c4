"""Which runs are wanted.

Search attributes let the server narrow a listing, but not every run has them. So each row is also checked here.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, get_args

from endstop.exceptions import ConfigError
from endstop.records.errors import AgentError
from endstop.records.labels import check_labels
from endstop.records.result import RunState
from endstop.runs.finding.summaries import RunSummary
from endstop.tools.base import check_name
from endstop.workflows.index import AGENT, ENDING, LABELS, STATE, Registered, terms
from endstop.workflows.wire import WORKFLOW

ENDINGS = ("success", *(kind.model_fields["category"].default for kind in get_args(get_args(AgentError)[0])))

# An open workflow is running, or Temporal has paused it. An older server would refuse a query that named 'Paused'.
ENDED = "('Completed', 'Failed', 'Canceled', 'Terminated', 'TimedOut')"

# A label with any other character can't be quoted safely on every server. It is left out of the query, and is only
# compared here.
SAFE_IN_QUERY = re.compile(r"[A-Za-z0-9_.@:/=-]+")


@dataclass(frozen=True)
class Filter:
    """Which runs are wanted. `states` is for those that are in any of several."""

    agents: frozenset[str] | None = None
    state: str | None = None
    ending: str | None = None
    labels: Mapping[str, str] | None = None
    since: datetime | None = None
    until: datetime | None = None
    top_level: bool = False
    states: tuple[str, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        check_filters(self.state, self.ending)
        check_labels(self.labels)
        for agent in self.agents or ():
            check_name(agent, "An agent")
        for name, time in (("since", self.since), ("until", self.until)):
            if time is not None and not (isinstance(time, datetime) and time.utcoffset() is not None):
                raise ConfigError(f"{name} is a datetime with a time zone, as in datetime.now(UTC), not {time!r:.80}.")

    def query(self, registered: Registered) -> str:
        parts = [f"WorkflowType = '{WORKFLOW}'", "ExecutionStatus != 'ContinuedAsNew'"]
        if self.state or self.states or self.ending:
            parts.append(f"ExecutionStatus {'IN' if self.ending or self.state == 'ended' else 'NOT IN'} {ENDED}")
        parts += [f"StartTime {sign} '{_text(t)}'" for sign, t in ((">=", self.since), ("<=", self.until)) if t]
        wanted: list[tuple[str, Any]] = []
        if registered.states:
            wanted += [(AGENT.name, self.agents), (STATE.name, self._open_states)]
            wanted += [(ENDING.name, self.ending and [self.ending])]
        if registered.labels and self.labels:
            wanted += [(LABELS.name, [term]) for term in terms(self.labels) if SAFE_IN_QUERY.fullmatch(term)]
        for name, values in wanted:
            if values:  # A run that began before the attribute was registered lacks it.
                parts.append(f"({name} IN ({', '.join(map(repr, sorted(values)))}) OR {name} IS NULL)")
        return " AND ".join(parts)

    def takes(self, run: RunSummary) -> bool:
        return (
            (self.agents is None or run.agent in self.agents)
            and self.state in (None, run.state)
            and (not self.states or run.state in self.states)
            and self.ending in (None, run.ending)
            and (self.labels or {}).items() <= run.labels.items()
            and (self.since is None or self.since <= run.started_at)
            and (self.until is None or run.started_at < self.until)
            and not (self.top_level and (run.parent_id or run.kind == "undo"))
        )

    @property
    def _open_states(self) -> tuple[str, ...]:
        return self.states if self.state in (None, "ended") else (str(self.state),)


def only(agent: str | None) -> frozenset[str] | None:
    return None if agent is None else frozenset([check_name(agent, "An agent")])


def check_filters(state: str | None, ending: str | None) -> None:
    if state in ENDINGS:
        raise ConfigError(f"{state!r} is an ending, and not a state. Filter by ending.")
    for what, given, known in (("state", state, get_args(RunState)), ("ending", ending, ENDINGS)):
        if given is not None and given not in known:
            raise ConfigError(f"There is no {what} {given!r}. There are: {', '.join(known)}.")


def _text(time: datetime) -> str:
    """Write a time for a query, moved into the range of years that Temporal can compare."""
    time = min(max(time, datetime(1970, 1, 2, tzinfo=UTC)), datetime(2200, 1, 1, tzinfo=UTC))
    return time.astimezone(UTC).isoformat().replace("+00:00", "Z")
