"""Finding runs by what each has told the server, a page at a time."""

import base64
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from temporalio.client import Client

from endstop.exceptions import ConfigError
from endstop.records.data import digest
from endstop.runs.finding import scans
from endstop.runs.finding.attributes import registered
from endstop.runs.finding.filters import Filter
from endstop.runs.finding.scans import log
from endstop.runs.finding.summaries import ListedRun, RunSummary, label_terms, with_usage

__all__ = ["find", "log", "page", "registered", "runs"]


async def runs(client: Client, wanted: Filter) -> AsyncIterator[RunSummary]:
    async with aclosing(find(client, wanted)) as pages:
        async for found in pages:
            for each in await with_usage(client, found):
                yield each.run


async def page(client: Client, wanted: Filter, limit: int, cursor: str | None) -> tuple[list[RunSummary], str | None]:
    """Up to `limit` runs, and the cursor of those after them.

    A cursor is a page of Temporal's, and how many wanted runs to skip from there.
    """
    rows, following = await (
        _later_page(client, wanted, limit, cursor) if cursor else _first_page(client, wanted, limit)
    )
    return [each.run for each in await with_usage(client, rows)], following


async def find(client: Client, wanted: Filter) -> AsyncGenerator[list[ListedRun]]:
    """Yield the wanted runs a page at a time."""
    unknown: set[str] = set()
    async with aclosing(scans.shared(client, wanted)) as pages:
        async for found in pages:
            unknown.update(each.run.id for each in found if _is_unknown(each) and not wanted.takes(each.run))
            yield [each for each in found if wanted.takes(each.run)]
    if unknown:
        log.warning("Encrypted runs that can't be matched without their codec: %d. Set ENDSTOP_CODEC.", len(unknown))


async def _first_page(client: Client, wanted: Filter, limit: int) -> tuple[list[ListedRun], str | None]:
    """The scan may be shared, and its tokens may then name other callers' runs. So this cursor only counts."""
    rows: list[ListedRun] = []
    async with aclosing(find(client, wanted)) as pages:
        async for found in pages:
            if len(rows := rows + found) > limit:
                return rows[:limit], _cursor(b"", limit)
    return rows, None


async def _later_page(client: Client, wanted: Filter, limit: int, cursor: str) -> tuple[list[ListedRun], str | None]:
    token, skip = _read_cursor(cursor)
    rows: list[ListedRun] = []
    async with aclosing(scans.alone(client, wanted, token)) as pages:
        async for listed, token in pages:
            found, end = [each for each in listed if wanted.takes(each.run)], skip + limit - len(rows)
            rows, skip = rows + found[skip:end], max(0, skip - len(found))
            if len(found) > end:
                return rows, _cursor(token, end)
    return rows, None


def _cursor(token: bytes, place: int) -> str:
    """Write a cursor, with a checksum.

    Temporal takes a garbled token for a fault of its own, and its client would then repeat the request again and again.
    """
    text = f"{base64.urlsafe_b64encode(token).decode()}.{place}"
    return f"{text}.{digest(text)}"


def _read_cursor(cursor: str) -> tuple[bytes, int]:
    with suppress(ValueError):
        encoded, place, _ = cursor.split(".")
        if _cursor(token := base64.urlsafe_b64decode(encoded), skip := abs(int(place))) == cursor:
            return token, skip
    raise ConfigError("The cursor isn't one that a listing gave.")


def _is_unknown(found: ListedRun) -> bool:
    return not (found.run.is_readable or label_terms(found.execution))
