"""Reaching a Temporal server: the one that is configured, or else a local one of our own."""

from endstop.server.binary import find_binary
from endstop.server.connection import connect, is_configured
from endstop.server.default import ensure_local, running_local, stop_local
from endstop.server.local import SEARCH_ATTRIBUTES, LocalServer

__all__ = [
    "SEARCH_ATTRIBUTES",
    "LocalServer",
    "connect",
    "ensure_local",
    "find_binary",
    "is_configured",
    "running_local",
    "stop_local",
]
