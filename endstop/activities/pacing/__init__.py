"""When a worker may send a model call, so that a provider's rate limit is a queue and no source of failures.

Workers share a limit and never talk to each other. Each learns of the others only through the provider:

- `bucket.py` follows a meter that the provider describes in its headers.
- `throttle.py` finds the pace by trial, for a provider that only says "429".
- `pacer.py` has both for one endpoint, and judges what a refusal means.
- `queue.py` says which of the waiting calls is next.

Nothing here reads a clock or waits, so `tests/activities/test_pacing.py` can simulate whole fleets.
`resources/limits.py` does the waiting, and `loop/rate_limits.py` says for how long a run puts up with it.
"""
