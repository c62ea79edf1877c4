"""Where Endstop keeps things on this machine. Neither folder is created until something is put in it."""

import os
from pathlib import Path

import platformdirs


def data_folder() -> Path:
    """What must be kept: the local server's database, and artifacts."""
    if home := os.environ.get("ENDSTOP_HOME"):
        return Path(home).expanduser().absolute()
    return platformdirs.user_data_path("endstop", appauthor=False)


def cache_folder() -> Path:
    """What can be fetched again. It doesn't follow `ENDSTOP_HOME`, so that many homes share one download."""
    if cache := os.environ.get("ENDSTOP_CACHE"):
        return Path(cache).expanduser().absolute()
    return platformdirs.user_cache_path("endstop", appauthor=False)
