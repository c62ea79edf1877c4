"""The tables of the archive, as the latest migration leaves them. A test holds the two together.

A run is known here by its `uid`, since its id can be used again once it has been deleted.
"""

from sqlalchemy import Boolean, Column, ColumnElement, Index, Integer, LargeBinary, MetaData, Table, Text

from endstop.database.columns import JSON, NAME, Sealed, Time

METADATA = MetaData()
VERSION_TABLE = "endstop_version"

# One row, which says whose database this is.
owner = Table(
    "endstop_owner",
    METADATA,
    Column("id", NAME, primary_key=True),
    Column("namespace", Text, nullable=False),
    Column("namespace_id", Text, nullable=False),
)

# What a listing says of a run, as of its latest `execution`. An open run is here once it has had news.
runs = Table(
    "endstop_runs",
    METADATA,
    Column("uid", NAME, primary_key=True),
    Column("id", NAME, nullable=False),
    Column("execution", NAME, nullable=False),
    Column("history_length", Integer, nullable=False),
    Column("agent", NAME, nullable=False),
    Column("kind", NAME, nullable=False),
    Column("is_rehearsal", Boolean, nullable=False),
    Column("parent_id", NAME),
    Column("labels", JSON, nullable=False),
    Column("usage", JSON),
    Column("ending", NAME),
    Column("started_at", Time, nullable=False),
    Column("ended_at", Time),
    Index("endstop_runs_by_id", "id"),
    Index("endstop_runs_by_end", "ended_at", "uid"),
    Index("endstop_runs_by_start", "started_at"),
    Index("endstop_runs_by_agent", "agent", "ended_at", "uid"),
    Index("endstop_runs_by_ending", "ending", "ended_at", "uid"),
)

# The labels of the runs that have ended, once more, so that one index finds a page of a tenant's runs.
labels = Table(
    "endstop_labels",
    METADATA,
    Column("uid", NAME, primary_key=True),
    Column("name", NAME, primary_key=True),
    Column("value", NAME, nullable=False),
    Column("ended_at", Time, nullable=False),
    Index("endstop_labels_by_value", "name", "value", "ended_at", "uid"),
)

# A workflow execution. `description` is Temporal's, with a memo in plain JSON that has no pending items.
# Its events are kept `through` a cursor. They are all that there are while its history has the length `whole_at`.
# `snapshot` and `result` come when it has closed. `news` is the last mark of its memo that has been dealt with.
executions = Table(
    "endstop_executions",
    METADATA,
    Column("id", NAME, primary_key=True),
    Column("uid", NAME, nullable=False),
    Column("run_id", NAME, nullable=False),
    Column("history_length", Integer, nullable=False),
    Column("description", LargeBinary, nullable=False),
    Column("generations", JSON, nullable=False),
    Column("through", Integer, nullable=False),
    Column("whole_at", Integer),
    Column("news", Text, nullable=False),
    Column("snapshot", Sealed),
    Column("result", Sealed),
    Index("endstop_executions_by_run", "uid"),
)

# An execution's events, a stretch in each row. Two writers may cut them differently, so rows may overlap.
events = Table(
    "endstop_events",
    METADATA,
    Column("execution", NAME, primary_key=True),
    Column("through", Integer, primary_key=True),
    Column("events", Sealed, nullable=False),
)

# Each message of a conversation that has been answered. Its turn's events come `after` one cursor, `through` another.
turns = Table(
    "endstop_turns",
    METADATA,
    Column("uid", NAME, primary_key=True),
    Column("message_id", NAME, primary_key=True),
    Column("after", Integer, nullable=False),
    Column("through", Integer, nullable=False),
    Column("ending", NAME, nullable=False),
    Column("ended_at", Time, nullable=False),
    Index("endstop_turns_by_ending", "ending", "ended_at"),
    Index("endstop_turns_by_end", "ended_at"),
)

# The runs that have been deleted, so that a write which was still on its way can't bring one back.
erased = Table(
    "endstop_erased",
    METADATA,
    Column("uid", NAME, primary_key=True),
    Column("erased_at", Time, nullable=False),
)

# How far each search for what was missed has come, and when some worker is to take it up next.
sweeps = Table(
    "endstop_sweeps",
    METADATA,
    Column("name", NAME, primary_key=True),
    Column("through", Time),
    Column("due_at", Time, nullable=False),
)

# A listing goes by how far these two have come.
CLOSED_SWEEP, SECOND_CLOSED_SWEEP = "closed", "closed minutes ago"

# The executions that have something which the database lacks. `fault` says why the last of the `tries` failed.
backlog = Table(
    "endstop_backlog",
    METADATA,
    Column("execution", NAME, primary_key=True),
    Column("run_id", NAME, nullable=False),
    Column("happened_at", Time, nullable=False),
    Column("due_at", Time, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("fault", Text, nullable=False),
    Index("endstop_backlog_by_time", "happened_at"),
)


def begins_with(id: ColumnElement[str], prefix: str) -> ColumnElement[bool]:
    """A range, since an index serves that, and SQLite's `LIKE` ignores case. No id has the last character of all."""
    return (id >= prefix) & (id < prefix + "\U0010ffff")
