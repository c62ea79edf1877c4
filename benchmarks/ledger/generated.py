"""Ended runs at even intervals, with their model calls, as rows that are made in SQL."""

from datetime import datetime, timedelta

import psycopg

TENANTS, CALLS = 100, 2

RUNS = f"""
    SELECT n, %(since)s + n * %(interval)s AS at, md5(n::text)::uuid::text AS uid, 'desk-' || to_hex(n) AS id,
        't' || mod(n, {TENANTS}) AS tenant
    FROM generate_series(0, %(runs)s - 1) AS n
"""
LABELS = "jsonb_build_object('tenant', tenant, 'plan', 'pro')"
FILLS = {
    "endstop_tallies": f"""
        (started_at, tool_calls, delegated_tool_calls, is_sub_agent, is_unknown, ending, tenant, tenant_label, run_id,
            uid, agent, labels)
        SELECT at, 1, 0, false, false, CASE WHEN mod(n, 53) = 0 THEN 'max_cost' ELSE 'success' END, tenant, 'tenant',
            id, uid, 'desk', {LABELS}
        FROM ({RUNS}) AS runs
    """,
    "endstop_ledger": f"""
        (sent_at, input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, is_estimated, is_unpriced, source,
            cost_usd, tenant, tenant_label, model, id, uid, run_id, agent, purpose, top_id, top_agent, labels)
        SELECT at, 2000 + mod(n, 900), 100 + mod(n, 70), 1500, 0, mod(n, 97) = 0, false, 50, 0.004, tenant, 'tenant',
            'claude-sonnet-5-5', left(md5(n || ' ' || call), 24), uid, id, 'desk', 'turn', id, 'desk', {LABELS}
        FROM (SELECT *, generate_series(1, {CALLS}) AS call FROM ({RUNS}) AS runs) AS calls
    """,
}


def fill(url: str, runs: int, since: datetime, until: datetime) -> None:
    """The tables end as a fleet would leave them. Their indexes are built last only because that is quicker."""
    given = {"since": since, "interval": _interval(runs, since, until), "runs": runs}
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("SET maintenance_work_mem = '256MB'")
        for table, rows in FILLS.items():
            indexes = connection.execute("SELECT indexname, indexdef FROM pg_indexes WHERE tablename = %s", [table])
            definitions = dict(indexes.fetchall())
            connection.execute(f"ALTER TABLE {table} DROP CONSTRAINT {table}_pkey")
            connection.execute(f"DROP INDEX IF EXISTS {', '.join(definitions)}")
            with connection.transaction():  # A table that was emptied in the same transaction is filled with no log.
                connection.execute(f"TRUNCATE {table}")
                connection.execute(f"INSERT INTO {table} {rows}", given)
            for definition in definitions.values():
                connection.execute(definition)
            connection.execute(f"ALTER TABLE {table} ADD PRIMARY KEY USING INDEX {table}_pkey")
            connection.execute(f"VACUUM ANALYZE {table}")
        # No worker runs beside the benchmark, so this stands for the sweeps with which a fleet keeps up.
        connection.execute(
            "INSERT INTO endstop_sweeps VALUES ('closed', now() + '1 day', now()) ON CONFLICT DO NOTHING"
        )
        connection.execute("CHECKPOINT")


def count(runs: int, first: datetime, last: datetime, since: datetime, until: datetime, tenant: int | None) -> int:
    """How many of the runs that were spread from `first` to `last` are in a period, and are this tenant's."""
    interval = _interval(runs, first, last)
    start, end = (min(-((first - time) // interval), runs) for time in (since, until))
    return sum(tenant in (None, number % TENANTS) for number in range(start, end))


def _interval(runs: int, since: datetime, until: datetime) -> timedelta:
    """Whole milliseconds, so that SQL and Python agree on each run's time."""
    return timedelta(milliseconds=1000 * (until - since).total_seconds() // runs)
