"""Housekeeping: `server stop`, `artifacts expire`, `database adopt` and `reencrypt`."""

import asyncio
import os
import time
from datetime import timedelta
from typing import Annotated

import typer

from endstop.artifacts import open_store
from endstop.artifacts.errors import StoreError
from endstop.artifacts.holding import Holds, archive_mark
from endstop.artifacts.stores import ArtifactStore
from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display.lines import plural
from endstop.cli.display.output import note, print_json, say
from endstop.cli.status import Status
from endstop.exceptions import ConfigError
from endstop.records.budget import LONGEST_DURATION

# The seconds between two lines that say how far `reencrypt` has come.
TELL_EVERY = 10.0


async def stop(as_json: options.Json = False) -> None:
    """Stop the local server. Unfinished runs go on at its next start."""
    from endstop.server import stop_local

    stopped = await stop_local()
    if as_json:
        print_json({"stopped": stopped})
    else:
        say("Stopped the local server." if stopped else "The local server isn't running.")


async def expire(
    older_than: Annotated[float, options.duration_option("Such as 30d. Choose more than any run lasts.")],
    artifacts: options.Artifacts = None,
    even_archived: Annotated[
        bool, typer.Option("--even-archived", help="Also delete the files of runs that an archive keeps.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Delete the files and large tool results that are older than this, unless an archived run uses them."""
    store = open_store(artifacts)
    try:
        keep = set() if even_archived else await _keys_of_archive(store)
        count = await store.expire(timedelta(seconds=min(older_than, LONGEST_DURATION)), keep)
    except StoreError as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"The artifact store is unusable: {cause}") from error
    if as_json:
        print_json({"expired": count})
        return
    say(f"Deleted {plural(count, 'artifact')}.")
    if keep:
        note(f"Archived runs use {plural(len(keep), 'other')}, which `endstop expire` removes with those runs.")


async def _keys_of_archive(store: ArtifactStore) -> set[str]:
    """With no sign of an archive, this needs no server."""
    archives = await Holds(store, "").archives()
    if not (archives or os.environ.get("ENDSTOP_DATABASE_URL")):
        return set()
    from endstop.client import reader_of
    from endstop.runs.deleting import old_files

    reader = reader_of(await connect())
    if database := reader.database:
        await database.check()
    if others := sorted(archives - {database.id if database else ""}):
        raise ConfigError(
            "This store has the files of an archive that this process lacks, so nothing was deleted. Set "
            "ENDSTOP_DATABASE_URL as the workers do, use `endstop expire`, or pass --even-archived. If that database "
            f"is gone for good, remove {archive_mark(others[0])} from the store."
        )
    return await old_files.keys_of_archive(reader, database, store) if database else set()


async def adopt(as_json: options.Json = False) -> None:
    """Tie the database to this server and namespace, after the runs have moved here for good."""
    from endstop.client import reader_of
    from endstop.database import needed, schema

    database = needed(reader_of(await connect()).database, "`endstop database adopt`")
    await asyncio.to_thread(schema.adopt, database.url, database.namespace, await database.namespace_id())
    if as_json:
        print_json({"database": database.name, "namespace": database.namespace})
    else:
        say(f"The database {database.name} now belongs to the namespace {database.namespace!r} of this server.")


async def reencrypt(
    resume: Annotated[
        str | None, typer.Option(metavar="PLACE", help="Go on from a place that an interrupted try gave.")
    ] = None,
    artifacts: options.Artifacts = None,
    as_json: options.Json = False,
) -> Status:
    """Pass the archive and the artifacts through the codec again, so that they no longer need an old key."""
    from endstop.client import reader_of
    from endstop.runs.deleting.stored_files import name_some
    from endstop.runs.reencrypting import Reencryption

    client = await connect()
    database, store = reader_of(client).database, open_store(artifacts)
    if not database and await Holds(store, "").archives():
        raise ConfigError("This store's workers have a database, and this process has none. Set ENDSTOP_DATABASE_URL.")
    work = Reencryption(client.temporal, database, store)
    tally, reached, told_at = work.tally, resume, time.monotonic()
    try:
        async for place in work.places(resume):
            # A try that went on from past something unreadable would end as if all were well.
            reached = reached if tally.unreadable else place
            if reached and time.monotonic() > told_at + TELL_EVERY:
                told_at = time.monotonic()
                note(f"If this is interrupted, go on with --resume {reached}", "dim")
    except BaseException:
        if reached != resume:
            note(f"To go on from here, add --resume {reached}")
        raise
    if database and not await database.scrub():
        note("The database's file was busy, so its unused space may still hold what the old key opens.")
    if as_json:
        print_json({"values": tally.values, "artifacts": tally.artifacts, "unreadable": sorted(tally.unreadable)})
    else:
        say(f"Stored {plural(tally.values, 'value')} of the archive and {plural(tally.artifacts, 'artifact')} anew.")
        note("Temporal's own histories and schedules are as they were. Keep the old key while it has any of those.")
    if tally.unreadable:
        note(
            f"This codec can't open these runs and artifacts, so they are as they were: {name_some(tally.unreadable)}."
        )
    return Status.FAILED if tally.unreadable else Status.OK
