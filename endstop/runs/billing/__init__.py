"""The ledger: one row for each request that was sent to a provider. No run ever waits for it.

A row has two ways in, and both end in `rows.write`.

- From the step. `activities/model_calls/metering.py` hands a line to `temporal/recorder.py` before the request, and
  another after it. They are written in batches, and are held in memory while the database is away.
- From the history. A step's outcome says which requests it sent, and its heartbeats say what they had used so far. The
  workflow notes that (`workflows/requests.py`), and the archive's transaction writes it (`from_archive.py`). This
  brings in what a dead worker held, the calls of a worker that has no database, and the runs of earlier releases.

Both ways give a request the same id, from the run's uid, the step's activity and the request's number within it. Each
line says how well it knows the amounts (`records.ledger.Source`), and replaces only one that knew less. So lines may
come in any order, and any number of times.

`totals.py` is `usage()`. It has `sums.py` add the rows up, or with no database `from_memos.py` add up the runs.
`gaps.py` finds the runs that the ledger lacks. `of_listing.py` adds up the rows of a listing instead.
"""
