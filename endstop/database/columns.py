"""Column types that mean the same on SQLite and on PostgreSQL. Migrations use them too, so none may change."""

from datetime import UTC, datetime

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql

# Text that sorts by its bytes whatever the server's locale, so that an index serves a search by how it begins.
NAME = sql.Text().with_variant(sql.Text(collation="C"), "postgresql")
JSON = sql.JSON(none_as_null=True).with_variant(postgresql.JSONB(none_as_null=True), "postgresql")


class Time(sql.TypeDecorator[datetime]):
    """A moment, which is always read in UTC. SQLite would drop the time zone, and keep the local hour."""

    impl = sql.DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: sql.Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: sql.Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


class Sealed(sql.TypeDecorator[bytes]):
    """Bytes that have passed through the payload codec. Only a column of this type may hold any of a run's text."""

    impl = sql.LargeBinary
    cache_ok = True
