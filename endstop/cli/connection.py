"""Reaching the server from a command."""

import os
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING

from endstop.cli import logs
from endstop.cli.display.output import note, stdout_reserved
from endstop.exceptions import RunNotFoundError

if TYPE_CHECKING:
    from endstop.client import Client


async def connect(task_queue: str | None = None, *, quiet: bool = False) -> "Client":
    """The configured server, or else the local one, which is started if need be."""
    from endstop import server
    from endstop.client import Client
    from endstop.server.converter import configured_converter

    logs.adopt_temporal()
    with stdout_reserved() if os.environ.get("ENDSTOP_CODEC") else nullcontext():
        converter = await configured_converter()
    if not quiet and not server.is_configured() and not server.running_local():
        note("Starting the local Temporal server. It stays up until `endstop server stop`.", "dim")
    return await Client.connect(task_queue=task_queue, data_converter=converter)


def address(client: "Client") -> str:
    return client.temporal.service_client.config.target_host


def database_name(client: "Client") -> str:
    from endstop.client import reader_of

    database = reader_of(client).database
    return database.name if database else "none: set ENDSTOP_DATABASE_URL to keep runs past Temporal's retention"


async def reuse(client: "Client", id: str | None) -> str | None:
    """What to tell the user if a start with this id would find a run, and not begin one."""
    from endstop.client import reader_of

    if id:
        with suppress(RunNotFoundError):
            is_open = (await reader_of(client).describe(id, needs_archive=False)).is_open
            state = "goes on" if is_open else "has ended"
            return f"This id belongs to an earlier run, which {state}. What is given now is not used."
    return None
