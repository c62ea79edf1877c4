"""How far the database lags behind Temporal.

A worker keeps the moment through which the database was last seen to have everything. The lag is the time since then,
so it grows by itself while the database is away, and whatever else keeps that moment from moving on.
"""

import time
from datetime import UTC, datetime

import sqlalchemy as sql
from sqlalchemy import Connection

from endstop.database import tables
from endstop.runs.archiving import sweeps
from endstop.telemetry.setup import is_measuring

MEASURE_EVERY = 10.0

_backlog = tables.backlog.c
_SWEPT_THROUGH = sql.select(tables.sweeps.c.through).where(tables.sweeps.c.name == sweeps.CLOSED)
_OLDEST_NEW = sql.select(sql.func.min(_backlog.happened_at)).where(_backlog.tries == 0)
_OLDEST_FAILING = sql.select(sql.func.min(_backlog.happened_at)).where(_backlog.tries > 0)


class Lag:
    """The runs that can't be archived are measured apart, or one of them would hide all other lag for weeks."""

    def __init__(self) -> None:
        self._started_at = self._through = datetime.now(UTC)
        self._failing_since: datetime | None = None
        self._measure_at = 0.0

    def measure(self, connection: Connection) -> None:
        if is_measuring() and time.monotonic() >= self._measure_at:
            # The sweep is read first, since it moves on only after it has added to the backlog.
            swept_through = connection.scalar(_SWEPT_THROUGH) or self._started_at
            self._through = min(swept_through, connection.scalar(_OLDEST_NEW) or swept_through)
            self._failing_since = connection.scalar(_OLDEST_FAILING)
            self._measure_at = time.monotonic() + MEASURE_EVERY

    def seconds(self) -> dict[str, float]:
        now = datetime.now(UTC)
        since = {"catching_up": self._through, "failing": self._failing_since or now}
        return {cause: max(0.0, (now - moment).total_seconds()) for cause, moment in since.items()}
