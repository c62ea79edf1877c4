"""What a client knows of its namespace's search attributes. Finding out spends listings, so it is remembered."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from temporalio.client import Client

from endstop.exceptions import ServerError
from endstop.runs.finding import filters, pacing
from endstop.runs.reading import sharing
from endstop.runs.reading.patience import unless_refused
from endstop.workflows.index import AGENT, ENDING, LABELS, STATE, Registered

T = TypeVar("T")

REMEMBERED_FOR = 600.0
# A run that began less long ago may not be listed yet, and this machine's clock may differ from the server's.
SETTLED_AFTER = timedelta(hours=1)

# Each answer, with the time at which it is forgotten, by the function that gave it.
_known: WeakKeyDictionary[Client, dict[object, tuple[Any, float]]] = WeakKeyDictionary()


async def registered(client: Client) -> Registered:
    """Return which of our search attributes the namespace has. One that was missing is looked for again."""
    found, _ = _known.get(client, {}).get(_ask_registered, ((), 0))
    if not all(found):
        forget(client)
    return await _remembered(client, _ask_registered)


async def searchable(client: Client, wanted: filters.Filter) -> filters.Searchable:
    """Return what a query may use. An old answer makes a query wider than it need be, and never narrower."""
    has = await _remembered(client, _ask_registered)
    # The index of the states serves a search among open runs, so an inbox never waits for the count below.
    is_among_open = wanted.states or wanted.state not in (None, "ended")
    if is_among_open or not (has.labels and wanted.label_terms):
        return filters.Searchable(has, labelled_before=None)
    return filters.Searchable(has, await _remembered(client, _ask_labelled_before))


def forget(client: Client) -> None:
    _known.pop(client, None)


async def _remembered(client: Client, ask: Callable[[Client], Awaitable[T]]) -> T:
    async def learn() -> T:
        answer = await ask(client)
        _known.setdefault(client, {})[ask] = answer, time.monotonic() + REMEMBERED_FOR
        return answer

    known: tuple[T, float] | None = _known.get(client, {}).get(ask)
    if known and time.monotonic() < known[1]:
        return known[0]
    return await sharing.share((client, ask), learn, since=sharing.ANY_TIME)


async def _ask_registered(client: Client) -> Registered:
    """That is found by trying a query on them, since listing the attributes takes rights that a worker may lack."""

    async def knows(*names: str) -> bool:
        return await _count(client, " AND ".join(f"{name} = 'x'" for name in names)) is not None

    if await knows(AGENT.name, STATE.name, ENDING.name, LABELS.name):
        return Registered(states=True, labels=True)
    return Registered(states=await knows(AGENT.name, STATE.name, ENDING.name), labels=False)


async def _ask_labelled_before(client: Client) -> datetime | None:
    """No index serves this count. It is made once in a while so that the searches by label need not be so slow."""
    before = datetime.now(UTC) - SETTLED_AFTER
    try:
        return before if await _count(client, filters.lacking_only_labels(before)) == 0 else None
    except ServerError:  # On a very large table it may time out, and a listing can do without it.
        return None


async def _count(client: Client, query: str) -> int | None:
    """Return None if the server won't answer this query."""
    with unless_refused("count runs"):
        return (await pacing.in_turn(client, lambda sender: sender.count_workflows(query))).count
    return None
