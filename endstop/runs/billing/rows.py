"""Writing the ledger's lines as rows."""

from collections.abc import Collection, Iterable, Mapping
from datetime import UTC, datetime
from functools import cache
from typing import Any

import sqlalchemy as sql
from sqlalchemy import Connection
from sqlalchemy.dialects import postgresql, sqlite

from endstop.database import engines
from endstop.database.ledger import FORGOTTEN, calls, never_sent
from endstop.quotas import counting
from endstop.records.ledger import Line, Source
from endstop.records.usage import Usage
from endstop.runs.finding.summaries import ListedRun, RunSummary
from endstop.runs.starting import priority

COUNTS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens", "web_searches")
# An adapter may report any number, and one row that the database refused would hold up all the others.
MOST_TOKENS = 2**53


def write(connection: Connection, lines: Iterable[tuple[Line, str]], erased: Collection[str]) -> None:
    """Each line comes with its run's fairness key. `erased` is what `writing.erased_among` has said of their runs."""
    rows, sent, unsent = {}, {}, {}
    for line, fairness_key in _without_false_guesses(connection, list(lines)):
        id = line.id
        if line.usage is None:
            unsent[id] = line
        else:
            labels, fixed = line.payer.account.labels, line.payer.account.fixed_labels
            name = tenant_label(labels, fairness_key)
            # A confined caller may add any label, and must not put its calls on another's invoice by that.
            tenant = {"tenant_label": name, "tenant": (labels if fixed is None else fixed).get(name)}
            row = {"id": id} | _row(line, line.usage) | tenant
            rows[id], sent[id] = row | FORGOTTEN if line.payer.uid in erased else row, line
    counting.count(connection, [*sent.values(), *unsent.values()])
    if rows:  # Two workers that lock their rows in the same order can't deadlock.
        connection.execute(_upsert(connection.dialect.name), [rows[id] for id in sorted(rows)])
    if unsent:
        connection.execute(calls.delete().where(calls.c.id.in_(unsent), calls.c.source < Source.OUTCOME.value))
    if known := [{"id": id} for id in sorted(unsent) if unsent[id].source is Source.SETTLED]:
        connection.execute(engines.insert(connection, never_sent).on_conflict_do_nothing(), known)


def _without_false_guesses(connection: Connection, lines: list[tuple[Line, str]]) -> list[tuple[Line, str]]:
    guessed = [line.id for line, _ in lines if line.source is Source.GUESS]
    false = set(connection.scalars(sql.select(never_sent.c.id).where(never_sent.c.id.in_(guessed)))) if guessed else ()
    return [(line, key) for line, key in lines if not (line.source is Source.GUESS and line.id in false)]


def tenant_label(labels: Mapping[str, str], fairness_key: str) -> str:
    """The client that started a run chose the label for its tenant, and the run's fairness key shows which it was."""
    usual = priority.fair_label(None)
    fitting = (name for name in (usual, *labels) if priority.of(None, labels, name).fairness_key == fairness_key)
    return next(fitting, usual)


def billed_run(listed: ListedRun, fairness_key: str) -> tuple[RunSummary, dict[str, str | None]]:
    """Return the run as it is billed, and the columns that name its tenant."""
    labels = listed.entry.billed_as
    name = tenant_label(listed.run.labels if labels is None else labels, fairness_key)
    run = listed.as_billed(name)
    return run, {"tenant_label": name, "tenant": run.labels.get(name)}


def _row(line: Line, usage: Usage) -> dict[str, Any]:
    payer, account = line.payer, line.payer.account
    names = {
        "model": line.model,
        "uid": payer.uid,
        "run_id": payer.run_id,
        "turn": payer.turn,
        "agent": payer.agent,
        "top_id": account.top_id or payer.run_id,
        "top_agent": account.top_agent or payer.agent,
    }
    return {
        **{column: name.replace("\0", "") or None for column, name in names.items()},
        **{column: min(max(getattr(usage, column), 0), MOST_TOKENS) for column in COUNTS},
        "sent_at": datetime.fromtimestamp(line.sent_at, UTC),
        "cost_usd": usage.cost_usd,
        "is_estimated": usage.estimated_calls > 0,
        "is_unpriced": usage.unpriced_calls > 0,
        "source": line.source.value,
        "purpose": payer.purpose,
        "labels": account.labels,
        "fixed_labels": account.fixed_labels,
    }


@cache
def _upsert(dialect: str) -> sql.Executable:
    """It never changes whose a row is, so a repeat can't bring back what a deletion has taken."""
    insert = postgresql.insert(calls) if dialect == "postgresql" else sqlite.insert(calls)
    amounts = (*COUNTS, "cost_usd", "is_estimated", "is_unpriced", "sent_at", "source")
    changes = {column: insert.excluded[column] for column in amounts}
    return insert.on_conflict_do_update(
        index_elements=["id"], set_=changes, where=insert.excluded.source > calls.c.source
    )
