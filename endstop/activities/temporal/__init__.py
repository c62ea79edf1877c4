"""Running steps as Temporal activities. Read `running_step.py` first."""
