"""The steps themselves: the only place where I/O and the user's code run.

`table.py` says which function does each step, and `job.py` what such a function has to work with. They are grouped in
`model_calls/`, `tool_calls/` and `lifecycle/`. `temporal/` runs them as activities, and keeps them alive in outages.
`pacing/` decides when a model call may be sent.
"""
