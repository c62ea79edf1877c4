"""`quota set`, `quota change`, `quota list` and `quota delete`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from endstop.cli import options
from endstop.cli.connection import connect
from endstop.cli.display.lines import moment
from endstop.cli.display.output import note, print_json, say, text
from endstop.cli.display.table import print_table
from endstop.exceptions import ConfigError
from endstop.quotas.records import Quota, QuotaStatus, QuotaUse, check_name

if TYPE_CHECKING:
    from endstop.client import Client

COLUMNS = ("QUOTA", "RUNS", "MONEY", "RESETS", "TOKENS A MINUTE", "CALLS", "")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The quota's name.")]
Usd = Annotated[float | None, typer.Option(metavar="DOLLARS", help="What may be spent in each period.")]
WhenSpent = Annotated[
    Literal["end", "wait"] | None, typer.Option(help="Whether a run then ends, as by default, or waits for more.")
]
Tokens = Annotated[int | None, typer.Option(min=1, metavar="N", help="Input and output tokens together.")]
Calls = Annotated[int | None, typer.Option(min=1, metavar="N", help="Model calls in flight at once.")]


async def set_(
    name: Name,
    per: Annotated[str | None, typer.Option(metavar="LABEL", help="Each value of this label has it to itself.")] = None,
    label: options.OnlyLabels = None,
    usd: Usd = None,
    period: Annotated[Literal["day", "month"] | None, typer.Option(help="Needed with --usd.")] = None,
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="A period begins at midnight there.")] = "UTC",
    when_spent: WhenSpent = None,
    tokens_per_minute: Tokens = None,
    max_concurrent_calls: Calls = None,
    replaces: Annotated[str | None, typer.Option(metavar="NAME", help="Hold its runs in place of that quota.")] = None,
    as_json: options.Json = False,
) -> None:
    """Add a quota, or put this in place of the one that has its name."""
    quota = Quota(
        name,
        per=per,
        labels=options.read_labels(label),
        usd=usd,
        period=period,
        timezone=timezone,
        when_spent=when_spent or "end",
        tokens_per_minute=tokens_per_minute,
        max_concurrent_calls=max_concurrent_calls,
        replaces=replaces,
    )
    client = await connect()
    await _put(client, quota, await _find(client, name), as_json)


async def change(
    name: Name,
    usd: Usd = None,
    when_spent: WhenSpent = None,
    tokens_per_minute: Tokens = None,
    max_concurrent_calls: Calls = None,
    as_json: options.Json = False,
) -> None:
    """Raise or lower a quota's limits, and keep the rest of it."""
    check_name(name, "A quota's name")
    changes = options.given(
        usd=usd, when_spent=when_spent, tokens_per_minute=tokens_per_minute, max_concurrent_calls=max_concurrent_calls
    )
    if not changes:
        raise ConfigError("Say what to change: --usd, --when-spent, --tokens-per-minute or --max-concurrent-calls.")
    if not (old := await _find(client := await connect(), name)):
        raise _unknown(name)
    if old.usd is None and (usd is not None or when_spent):
        raise ConfigError(f"The quota {name!r} has no cap on money. To give it one, use `endstop quota set`.")
    await _put(client, replace(old, **changes), old, as_json)


async def list_(
    label: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="Only those that hold a run with these. Repeatable.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """List the quotas, each with what is used of it."""
    labels = options.read_labels(label)
    found = await (await connect()).quotas(labels=labels or None)
    if as_json:
        for status in found:
            print_json(status)
    elif found:
        print_table(COLUMNS, [[text(cell) for cell in row] for status in found for row in _rows(status)])
    else:
        note("No quota holds a run with these labels." if labels else "There are no quotas.", "dim")


async def delete(name: Name, as_json: options.Json = False) -> None:
    """Remove a quota. The runs that wait for it go on."""
    check_name(name, "A quota's name")
    if not await (await connect()).delete_quota(name):
        raise _unknown(name)
    if as_json:
        print_json({"deleted": name})
    else:
        say(f"Deleted {name}.")


async def _find(client: "Client", name: str) -> Quota | None:
    return next((each.quota for each in await client.quotas() if each.quota.name == name), None)


async def _put(client: "Client", quota: Quota, old: Quota | None, as_json: bool) -> None:
    await client.set_quota(quota)
    if as_json:
        print_json(quota)
    else:
        say(f"{quota.name} is {_in_words(quota)}.")
    if old and old != quota:
        note(f"It was {_in_words(old)}.", "dim")


def _unknown(name: str) -> ConfigError:
    return ConfigError(f"There is no quota {name!r}. See `endstop quota list`.")


def _in_words(quota: Quota) -> str:
    limits = [
        "" if quota.usd is None else f"{_dollars(quota.usd)} a {quota.period} in {quota.timezone}",
        f"{quota.tokens_per_minute:,} tokens a minute" if quota.tokens_per_minute else "",
        f"{quota.max_concurrent_calls:,} calls at once" if quota.max_concurrent_calls else "",
    ]
    whose = f"each {quota.per}" if quota.per else "all runs together"
    only = f" with {options.written(quota.labels)}" if quota.labels else ""
    return ", ".join([" and ".join(filter(None, limits)), f"for {whose}{only}", *_remarks(quota)])


def _remarks(quota: Quota) -> list[str]:
    waits = ["runs wait once it is spent"] if quota.when_spent == "wait" else []
    return [f"in place of {quota.replaces}", *waits] if quota.replaces else waits


def _rows(status: QuotaStatus) -> Iterator[tuple[str, ...]]:
    quota = status.quota
    for use in status.used or [QuotaUse()]:
        labels = {**quota.labels, **({quota.per: use.value or "(each)"} if quota.per else {})}
        yield (
            quota.name,
            options.written(labels) or "(all)",
            ""
            if quota.usd is None
            else f"{_dollars(use.usd + use.lost_usd)} of {_dollars(quota.usd)} a {quota.period}",
            moment(status.resets_at) if status.resets_at else "",
            f"{use.tokens:,} of {quota.tokens_per_minute:,}" if quota.tokens_per_minute else "",
            f"{use.calls:,} of {quota.max_concurrent_calls:,}" if quota.max_concurrent_calls else f"{use.calls:,}",
            ", ".join([*(["spent"] if use.is_spent else []), *_remarks(quota)]),
        )


def _dollars(usd: float) -> str:
    return f"${usd:,.2f}" if usd >= 1 or usd == round(usd, 2) else f"${usd:.4f}"
