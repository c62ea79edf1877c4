"""How the artifact store fails. The three kinds have different remedies, so callers tell them apart by class."""

from endstop.exceptions import ConfigError, EndstopError


class StoreError(EndstopError):
    """Any of the kinds below. Its message may speak of the server, so the HTTP API keeps it from customers."""


class MissingArtifactError(StoreError):
    """The store works, but has no such artifact, or none that this codec can read. Another worker's may have it."""


class StoreRefusedError(StoreError):
    """The store refuses this process, or its folder or bucket can't be used. Trying again here won't help."""


class StoreSetupError(StoreRefusedError, ConfigError):
    """The store can't even be opened: its location is malformed, or its extra isn't installed."""


class StoreUnavailableError(StoreError):
    """The store, or the codec in front of it, is failing or silent for now. A later try may well succeed."""
