"""What Endstop raises. How a run ended is never raised: it is set on the result."""


class EndstopError(Exception):
    """A call could not be carried out. The message names the cause and the fix."""


class ConfigError(EndstopError, ValueError):
    """An agent, a tool, a setting or an input is malformed."""


class CodecError(ConfigError):
    """A run or its workers use a codec, and this client has none, or one with another key."""


class ServerError(EndstopError):
    """The Temporal server could not be started or reached, or it refused a request."""


class DatabaseError(EndstopError):
    """The database could not be reached, or it refused a request."""


class RunNotFoundError(EndstopError, LookupError):
    """No run has this id, or neither Temporal nor the archive keeps it any longer."""


class ControlError(EndstopError):
    """A control was refused: the run has ended, or the decision is unknown, late or conflicting."""


def how_to_install(extra: str) -> str:
    """The end of a message about a missing extra. It has the manual's command, which installs from a clone."""
    return f"Install the extra `{extra}`: in your clone of Endstop, run pip install '.[{extra}]'"
