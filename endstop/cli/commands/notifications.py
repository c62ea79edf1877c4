"""`notifications failed` and `notifications resend`."""

from typing import Annotated

import typer

from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display.lines import moment, plural
from endstop.cli.display.output import note, print_json, text
from endstop.cli.display.table import print_table
from endstop.cli.status import Status
from endstop.exceptions import ConfigError

COLUMNS = ("ID", "RECEIVER", "TYPE", "RUN", "TIME", "TRIES", "NEXT TRY", "FAULT")

OnlyReceiver = Annotated[str | None, typer.Option(metavar="NAME", help="Only those of this receiver.")]


async def failed(
    receiver: OnlyReceiver = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="At most this many.")] = 50,
    as_json: options.Json = False,
) -> None:
    """List the notifications that a receiver hasn't taken, the latest first."""
    rows: list[tuple[str, ...]] = []
    has_more = False
    async for each in (await connect()).failed_notifications(receiver=receiver):
        if has_more := len(rows) == limit:
            break
        if as_json:
            print_json(each)
        next_try = moment(each.next_try_at) if each.next_try_at else "given up"
        rows.append(
            (each.id, each.receiver, each.type, each.run_id, moment(each.time), str(each.tries), next_try, each.fault)
        )
    if rows and not as_json:
        print_table(COLUMNS, [[text(cell) for cell in row] for row in rows])
    if has_more:
        note("There are more. Raise --limit to see them.", "dim")
    if not rows and not as_json:
        note("There are no failed notifications.", "dim")


async def resend(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[ID]...", help="The notifications' ids.")] = None,
    receiver: OnlyReceiver = None,
    everything: Annotated[bool, typer.Option("--all", help="Every failed notification.")] = False,
    as_json: options.Json = False,
) -> Status:
    """Have failed notifications sent again now, and tried for three more days."""
    if not (ids or receiver is not None or everything) or (ids and everything):
        raise ConfigError("Say which to send again: by their ids, with --receiver NAME, or with --all.")
    count = await (await connect()).resend_notifications(ids or None, receiver=receiver)
    if as_json:
        print_json({"count": count})
    else:
        note(f"{plural(count, 'notification')} will be sent again.")
    if missing := len(set(ids)) - count if ids else 0:
        note(f"Left out: {plural(missing, 'id')} of no failed notification whose receiver a worker still has.")
    return Status.FAILED if missing else Status.OK
