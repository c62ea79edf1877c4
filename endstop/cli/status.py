"""The exit statuses of the commands."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    FAILED = 1
    MISUSE = 2
    NO_SERVER = 3
    CRASHED = 70
    INTERRUPTED = 130
    PIPE_CLOSED = 141
