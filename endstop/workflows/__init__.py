"""Carries the loop's decisions out on Temporal. None of the user's code runs here."""
