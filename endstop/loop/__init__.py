"""Every decision of a run, as pure functions of state and fact. Start at `core.py`."""
