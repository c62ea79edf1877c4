"""Alembic runs this file, within the transaction that `schema.py` has begun."""

from alembic import context

from endstop.database.tables import VERSION_TABLE

context.configure(context.config.attributes["connection"], version_table=VERSION_TABLE, transactional_ddl=True)
with context.begin_transaction():
    context.run_migrations()
