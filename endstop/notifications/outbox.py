"""The notifications in the database."""

from collections.abc import Collection

import sqlalchemy as sql
from sqlalchemy import Connection

from endstop.database.notification_tables import notifications


def forget(connection: Connection, uids: Collection[str]) -> None:
    """Remove all the notifications of these deleted runs, whether or not they have been delivered."""
    # Whoever locks several rows does so in the order of their ids, so that no two can deadlock.
    theirs = sql.select(notifications.c.id).where(notifications.c.uid.in_(uids)).order_by(notifications.c.id)
    connection.execute(notifications.delete().where(notifications.c.id.in_(theirs.with_for_update())))
