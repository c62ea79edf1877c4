"""Housekeeping: `server stop` and `artifacts expire`."""

from datetime import timedelta
from typing import Annotated

from endstop.artifacts import open_store
from endstop.cli import options
from endstop.cli.display.lines import plural
from endstop.cli.display.output import print_json, say
from endstop.exceptions import ConfigError
from endstop.records.budget import LONGEST_DURATION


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
    as_json: options.Json = False,
) -> None:
    """Delete the large tool results that were stored longer ago than this."""
    store = open_store(artifacts)
    try:
        count = await store.expire(timedelta(seconds=min(older_than, LONGEST_DURATION)))
    except Exception as error:  # A bucket's errors have no common class.
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"The artifact store is unusable: {cause}") from error
    if as_json:
        print_json({"expired": count})
    else:
        say(f"Deleted {plural(count, 'artifact')}.")
