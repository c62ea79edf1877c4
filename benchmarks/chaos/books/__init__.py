"""What the database must show once the storm is over: every call billed, every run kept, and every ending told.

A *family* is a run, a chat or a trip with all that came of it: sub-agents, undos, retries and forks. `audit.py` makes
the checks in order, since the later ones delete what the earlier ones read.
"""
