"""Running steps as Temporal activities. No other part of `activities` knows of Temporal. Read `keeper.py` first."""
