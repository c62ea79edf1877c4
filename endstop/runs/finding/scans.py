"""One listing for several callers.

Fifteen tenants who open their inboxes ask fifteen things, and the server answers ten a second. So callers who ask for
the same kind of run at the same time are served by one *scan*: a query for all that any of them wants, read a page at a
time. Three rules make that safe.

- A caller gets only the rows that its own filter takes. No page, count or token of a scan is passed on.
- Nothing is cached. A scan serves only those who had asked before its query was sent.
- A caller whose rows are crowded out by another's leaves. It begins again with the others who left, and at last alone.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import AsyncGenerator, Hashable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from endstop.exceptions import ConfigError, ServerError
from endstop.runs.finding import attributes, filters, pacing, summaries
from endstop.runs.finding.filters import Filter, Searchable
from endstop.runs.finding.summaries import ListedRun
from endstop.runs.reading import sharing
from endstop.runs.reading.askers import ASKER

log = logging.getLogger("endstop.listing")

# A page must fit a gRPC message of 4 MB, even if each memo is as large as it may be.
PAGE = 200
MOST_CALLERS = 100
SHARED_TRIES = 2
# Before it begins, a scan waits this many seconds for another caller, and at most so many times.
PAUSE = 0.025
MOST_PAUSES = 6
# A scan that goes past this page is bulk work, which gives way to other processes' listings.
QUICK_PAGES = 10


@dataclass(eq=False)
class _Caller:
    wanted: Filter
    asker: str
    # The next page for it to read. A page links only to later ones, so those that all have read are freed.
    page: "_Page | None" = None


@dataclass(eq=False)
class _Page:
    """`callers` are those who are still reading the scan, and is the same list on each of its pages."""

    query: str
    callers: list[_Caller]
    number: int
    rows: list[ListedRun]
    next_token: bytes
    next: "_Page | None" = field(default=None, repr=False)


# Those who wait for a first page, by their event loop, their client and the kind of run that they want.
_waiting: dict[Hashable, list[_Caller]] = {}


async def shared(client: Client, wanted: Filter) -> AsyncGenerator[list[ListedRun]]:
    """Yield pages that have each wanted run once, among others that the caller must leave out."""
    searchable = await attributes.searchable(client, wanted)
    own_query, seen = filters.query([wanted], searchable), set[str]()
    # The server can't leave sub-agents out, so they count as the caller's own here.
    asked = replace(wanted, top_level=False)
    for tries_left in reversed(range(SHARED_TRIES + 1)):
        caller = _Caller(wanted, ASKER.get())
        async with aclosing(_scan(client, caller, searchable, wanted.kind if tries_left else own_query)) as pages:
            async for page in pages:
                rows = [each for each in page.rows if each.execution.run_id not in seen]
                if page.query == own_query:
                    yield rows
                    continue
                own = [each for each in page.rows if asked.takes(each.run)]
                is_crowded_out = 2 * len(own) * len(page.callers) < len(page.rows)
                seen.update(each.execution.run_id for each in own)
                yield rows
                if is_crowded_out and page.next_token and tries_left:
                    break
            else:
                return


async def _scan(client: Client, caller: _Caller, searchable: Searchable, kind: Hashable) -> AsyncGenerator[_Page]:
    """Yield the pages of the next scan of this kind."""
    key = (asyncio.get_running_loop(), client, kind)
    (waiting := _waiting.setdefault(key, [])).append(caller)
    try:
        try:
            while not caller.page:  # It came too late for the scan that was under way.
                with _translated(client):
                    await sharing.share(key, partial(_begin, client, waiting, searchable), since=sharing.ANY_TIME)
        finally:
            waiting.remove(caller)
            if not waiting:
                del _waiting[key]
        while True:
            yield (page := caller.page)
            if not page.next_token:
                return
            with _translated(client):
                go_on = partial(_go_on, client, page)
                caller.page = page.next or await sharing.share(page, go_on, since=sharing.ANY_TIME)
    finally:
        if caller.page:
            caller.page.callers.remove(caller)
            caller.page = None


async def _begin(client: Client, waiting: list[_Caller], searchable: Searchable) -> None:
    """Give a first page to those who are waiting when the server takes the request."""

    async def request(sender: Client) -> _Page:
        callers = _in_turns([each for each in waiting if not each.page])[:MOST_CALLERS]
        return await _read(sender, filters.query([each.wanted for each in callers], searchable), callers, 1, b"")

    for _ in range(MOST_PAUSES):
        before = len(waiting)
        await asyncio.sleep(PAUSE)
        if len(waiting) <= before and not pacing.are_scarce(client):
            break
    page = await pacing.in_turn(client, request, lambda: (each.asker for each in waiting))
    page.callers[:] = [each for each in page.callers if each in waiting]  # Some may have been cancelled.
    for each in page.callers:
        each.page = page


async def _go_on(client: Client, page: _Page) -> _Page:
    page.next = await pacing.in_turn(
        client,
        lambda sender: _read(sender, page.query, page.callers, page.number + 1, page.next_token),
        lambda: (each.asker for each in page.callers),
        is_bulk=page.number >= QUICK_PAGES,
    )
    return page.next


async def _read(sender: Client, query: str, callers: list[_Caller], number: int, token: bytes) -> _Page:
    executions = sender.list_workflows(query, page_size=PAGE, next_page_token=token or None)
    await executions.fetch_next_page()
    rows = [await summaries.read(execution) for execution in executions.current_page or ()]
    return _Page(query, callers, number, rows, executions.next_page_token or b"")


def _in_turns(callers: list[_Caller]) -> list[_Caller]:
    """Each asker's first, then each one's second, and so on."""
    counts: Counter[str] = Counter()

    def place(caller: _Caller) -> int:
        counts[caller.asker] += 1
        return counts[caller.asker]

    return sorted(callers, key=place)


@contextmanager
def _translated(client: Client) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        reason = error.message
        if ASKER.get():  # The server may quote the query, which may name other callers' labels.
            log.warning("A listing failed: %s", reason)
            reason = "The log says why."
        if error.status != RPCStatusCode.INVALID_ARGUMENT:
            raise ServerError(f"The Temporal server couldn't list runs: {reason}") from error
        attributes.forget(client)  # One of them may have been removed.
        raise ConfigError(f"Temporal refuses this listing: {reason}") from error
