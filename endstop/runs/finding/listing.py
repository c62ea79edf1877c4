"""Finding runs by what each has told the server, a page at a time."""

import base64
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from endstop.exceptions import ConfigError, ServerError
from endstop.records.data import digest
from endstop.runs.finding.filters import Filter
from endstop.runs.finding.summaries import ListedRun, RunSummary, label_terms, read, with_usage
from endstop.runs.reading.patience import THROTTLED, patiently
from endstop.workflows.index import AGENT, ENDING, LABELS, STATE, Registered

log = logging.getLogger("endstop.listing")

# A page must fit a gRPC message of 4 MB, even if each memo is as large as it may be.
PAGE = 200


async def registered(client: Client) -> Registered:
    """Return which of our search attributes the namespace has.

    That is found by trying a query on them, since listing the attributes takes rights that a worker may lack.
    """
    if await _knows(client, AGENT.name, STATE.name, ENDING.name, LABELS.name):
        return Registered(states=True, labels=True)
    return Registered(states=await _knows(client, AGENT.name, STATE.name, ENDING.name), labels=False)


async def runs(client: Client, wanted: Filter) -> AsyncIterator[RunSummary]:
    async with aclosing(find(client, wanted)) as pages:
        async for found, _ in pages:
            for each in await with_usage(client, found):
                yield each.run


async def page(client: Client, wanted: Filter, limit: int, cursor: str | None) -> tuple[list[RunSummary], str | None]:
    """Up to `limit` runs, and the cursor of those after them. A cursor is a page of Temporal's, and a place in it."""
    token, skip = _read_cursor(cursor) if cursor else (b"", 0)
    rows: list[ListedRun] = []
    following = None
    async with aclosing(find(client, wanted, token)) as pages:
        async for found, token in pages:
            end = skip + limit - len(rows)
            rows, skip = rows + found[skip:end], 0
            if len(found) > end:
                following = _cursor(token, end)
                break
    return [each.run for each in await with_usage(client, rows)], following


async def find(client: Client, wanted: Filter, token: bytes = b"") -> AsyncGenerator[tuple[list[ListedRun], bytes]]:
    """Yield the wanted runs a page at a time, each page with the token that asks Temporal for it."""
    query, unknown = wanted.query(await registered(client)), 0
    executions = client.list_workflows(query, page_size=PAGE, next_page_token=token or None)
    while True:
        try:
            await patiently(executions.fetch_next_page)
        except RPCError as error:
            if error.status == RPCStatusCode.INVALID_ARGUMENT:
                raise ConfigError(f"Temporal refuses this listing: {error.message}") from error
            raise ServerError(f"The Temporal server couldn't list runs: {error.message}") from error
        found = [await read(execution) for execution in executions.current_page or ()]
        unknown += sum(_is_unknown(each) and not wanted.takes(each.run) for each in found)
        yield [each for each in found if wanted.takes(each.run)], token
        if not (token := executions.next_page_token or b""):
            break
    if unknown:
        log.warning("Encrypted runs that can't be matched without their codec: %d. Set ENDSTOP_CODEC.", unknown)


async def _knows(client: Client, *attributes: str) -> bool:
    query = " AND ".join(f"{name} = 'x'" for name in attributes)
    try:
        await patiently(lambda: client.count_workflows(query))
    except RPCError as error:
        if error.status in (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, *THROTTLED):
            raise ServerError(f"The Temporal server can't be reached: {error.message}") from error
        return False
    return True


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
