"""Measurements of Endstop, each run as a module from the root of the repository."""
