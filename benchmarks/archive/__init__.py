"""How quickly the archive is read, on PostgreSQL."""
