"""The database beside Temporal, for what must outlive its retention, be summed by the month or be shared by runs.

Importing this package doesn't load SQLAlchemy, which takes a while. Its other modules do, and so does any module that
holds statements. So a process imports those only once it knows that it has a database.
"""

from endstop.database.access import Database, database_of, needed

__all__ = ["Database", "database_of", "needed"]
