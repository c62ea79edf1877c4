"""`delete` and `expire`: removing runs, with what they stored."""

import asyncio
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display.lines import plural
from endstop.cli.display.output import note, print_json, say
from endstop.cli.status import Status
from endstop.exceptions import ConfigError

if TYPE_CHECKING:
    from endstop.runs.deleting.deleter import Deletion


def delete(
    id: Annotated[str | None, typer.Argument(metavar="ID", help="A run or a conversation.")] = None,
    label: options.OnlyLabels = None,
    force: Annotated[bool, typer.Option("--force", help="Terminate what is in flight, and delete that too.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")] = False,
    as_json: options.Json = False,
) -> Status:
    """Delete a run, or all that have these labels, with their sub-agents, files and memory."""
    labels = options.read_labels(label)
    if (id is None) == (not labels):
        raise ConfigError("Give either a run's id, or --label NAME=VALUE.")
    if not yes and not _confirmed(repr(id) if id is not None else f"all runs with {' and '.join(label or ())}", force):
        note("Nothing was deleted.")
        return Status.FAILED

    async def carry_out() -> "Deletion":
        client = await connect()
        return await (client.delete(labels=labels, force=force) if labels else client.delete(id, force=force))

    deletion = asyncio.run(carry_out())
    if as_json:
        print_json(deletion)
    else:
        memories = _memories(deletion.memories)
        say(f"Deleted {plural(len(deletion.runs), 'run')}, {plural(deletion.files, 'file')} and {memories}.")
        for sentence in deletion.remains:
            note(sentence)
    return Status.FAILED if deletion.skipped else Status.OK


async def expire(
    older_than: Annotated[float, options.duration_option("Such as 400d, since a run's end.")],
    artifacts: options.Artifacts = None,
    as_json: options.Json = False,
) -> Status:
    """Remove the runs that ended longer ago than this, with their files and memory. The ledger stays."""
    client = await connect()
    client.artifacts = artifacts
    expiry = await client.expire(older_than=older_than)
    if as_json:
        print_json(expiry)
    else:
        skipped = f" Skipped {plural(expiry.skipped, 'run')}." if expiry.skipped else ""
        memories = _memories(expiry.memories)
        say(f"Removed {plural(expiry.runs, 'run')}, {plural(expiry.files, 'file')} and {memories}.{skipped}")
        for sentence in expiry.remains:
            note(sentence)
    return Status.FAILED if expiry.skipped else Status.OK


def _memories(count: int) -> str:
    return f"{count:,} {'memory' if count == 1 else 'memories'}"


def _confirmed(what: str, force: bool) -> bool:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise ConfigError("A deletion can't be undone, and there is no terminal on which to ask. Pass --yes.")
    note(f"Delete {what}{', even in flight' if force else ''}, with files and memory? This can't be undone. [y/N]")
    return (options.read_line() or "").lower() in ("y", "yes")
