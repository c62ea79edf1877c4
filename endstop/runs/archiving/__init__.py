"""Keeping the database up to date with what Temporal has committed. No run ever waits for this.

There are two ways in, and both end in the one transaction of `writing.py`.

- The quick way, in `archiver.py`. A workflow that has news puts a mark in its memo, and hands its view to its worker.
  Once the server shows that mark, the task that wrote it has been committed, and the view can be written as it is.
- The sure way. `sweeps.py` lists runs, and notes each that has something which the database lacks. `backlog.py` then
  replays those. This takes in all that the quick way misses: what a dead worker held, what came while the database was
  away, terminated runs, and those of earlier releases.

Every write can be repeated, so it doesn't matter if both ways bring the same thing.
"""
