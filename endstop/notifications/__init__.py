"""Telling an operator's receivers what runs have asked, and how they ended. No run ever waits for this.

1. A worker that has a receiver writes its name to the database, with its own task queue (`subscriptions.py`).
2. Whichever worker archives a run's news adds a row for each receiver of that run's task queue, in the same transaction
   (`runs/archiving/telling.py`, `outbox.py`). So what is told has been committed, and what is archived gets told.
3. The workers that have the receiver take its rows, send them, and record how that went (`delivery.py`). A row is only
   lent to a worker, so it is sent again if that worker dies.

`records.py` and `receivers.py` hold the public names, and don't load SQLAlchemy.
"""
