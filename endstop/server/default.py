"""The local server that all of a user's processes share when no other is configured."""

import os

from endstop.exceptions import ConfigError
from endstop.folders import data_folder
from endstop.server import scrubbing
from endstop.server.local import LocalServer


class DefaultServer(LocalServer):
    """It takes Temporal's usual ports if they are free, so that the `temporal` CLI finds it unaided."""

    preferred_port = 7233
    preferred_ui_port = 8233

    def __init__(self) -> None:
        port, ui_port = _port("ENDSTOP_SERVER_PORT", least=1), _port("ENDSTOP_UI_PORT", least=0)
        if port is not None and port == ui_port:
            raise ConfigError(f"ENDSTOP_SERVER_PORT and ENDSTOP_UI_PORT are both {port}. They must differ.")
        super().__init__(data_folder() / "server", port, ui_port)


async def ensure_local() -> LocalServer:
    """The default local server, started unless it is running."""
    server = DefaultServer()
    await server.start()
    return server


def running_local() -> LocalServer | None:
    """The default local server, if it is running."""
    server = DefaultServer()
    return server if server.attach() else None


async def stop_local() -> bool:
    """Stop the default local server, and return whether it was running.

    Raises:
        ConfigError: `ENDSTOP_SERVER_PORT` or `ENDSTOP_UI_PORT` is invalid.
        ServerError: The server wouldn't stop, or its folder can't be locked.
    """
    server = DefaultServer()  # One that has crashed may still have deleted text to clear from its file.
    return (server.attach() or (server.folder / scrubbing.MARK).exists()) and await server.stop()


def _port(variable: str, least: int) -> int | None:
    if not (value := os.environ.get(variable, "").strip()):
        return None
    if not value.isdecimal() or not least <= int(value) <= 65_535:
        raise ConfigError(f"{variable} must be a number from {least} to 65535, not {value!r}.")
    return int(value)
