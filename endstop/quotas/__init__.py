"""Quotas: limits on what all the runs with some labels may use together, on whichever workers they run.

An *allowance* is a quota as it holds for one value of its label `per`. Whoever changes an allowance's rows first takes
its lock (`book.py`).

1. What is spent is a counter that is begun from the ledger (`store.py`), and that the ledger's own writes then move
   (`counting.py`). So the two agree, however late and often the ledger's lines come.
2. Before a call is sent, its worker *reserves* the most that it can cost (`gatekeeper.py`, `reserving.py`). A call may
   go while what is spent and what others have reserved are together under the cap. So whichever call goes last, all
   the others fit under the cap. A call is refused only by what is spent, and otherwise waits.
3. The call's line in the ledger ends its reservation. Until then its worker renews a lease on it, and says each time
   what the call may have cost if that is the last that is heard of it. Once the lease has lapsed, only that counts.
4. A run that waits for more money holds a timer, and has a row by which it is woken sooner (`waking.py`).

`records.py` holds the public names, and doesn't load SQLAlchemy.
"""
