"""Across runs: listings, usage, the inbox, and the agents."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field
from pydantic_core import to_json

from endstop.api.access import Caller, Inspector, Reader
from endstop.client import reader_of
from endstop.exceptions import ConfigError
from endstop.records.result import RunState
from endstop.runs.billing import of_listing, totals
from endstop.runs.billing.groups import UsageRow
from endstop.runs.finding import filters, paging
from endstop.runs.finding.summaries import RunSummary
from endstop.runs.handles import inbox_pages
from endstop.runs.handles.inbox import InboxItem

router = APIRouter(tags=["overview"])

MOST_ROWS = 1_000
# How many runs are looked at for the names of agents.
RECENT = 200

Limit = Annotated[int, Field(ge=1, le=MOST_ROWS)]


class _Whose(BaseModel):
    # A misspelt filter must not pass for an answer about one tenant.
    model_config = ConfigDict(extra="forbid")

    agent: str | None = None
    label: list[str] = Field(default=[], description="NAME=VALUE. A run must have each.")


class _Which(_Whose):
    state: RunState | None = None
    ending: str | None = None
    since: AwareDatetime | None = None
    until: AwareDatetime | None = None


class _Listed(_Which):
    id_prefix: str | None = Field(default=None, description="Only the runs whose ids begin with this.")
    failed: bool = Field(default=False, description="Only failed runs, and conversations with a failed turn.")
    turn_ending: str | None = Field(default=None, description="Only the conversations with a turn that ended so.")
    top_level: bool = Field(default=False, description="Leave out sub-agents' runs and undos.")


class TotalsQuery(_Listed):
    by: Literal["day", "hour"] | None = Field(default=None, description="A row for each, by when its runs began.")


class RunsQuery(_Listed):
    limit: Limit = 50
    cursor: str | None = Field(default=None, description="The `next` of the page before, with the same filters.")


class UsageQuery(_Which):
    by: str | None = Field(default=None, description="A label's name, or agent, model, ending, day or hour.")


class PendingQuery(_Whose):
    asked_by: str | None = Field(default=None, description="Like `agent`, but also as a sub-agent or after a handoff.")
    kind: Literal["approval", "question", "confirmation", "budget"] | None = None
    search: str | None = Field(default=None, max_length=500, description="Words that an item must all have.")
    limit: Limit = 200
    cursor: str | None = Field(default=None, description="The `next` of the page before, with the same filters.")


class Runs(BaseModel):
    runs: list[RunSummary]
    next: str | None


class Totals(BaseModel):
    rows: list[UsageRow]


class ListedTotals(Totals):
    """With `more`, there are more runs than could be counted, and the rows have only the latest."""

    more: bool


class Inbox(BaseModel):
    """`total` counts the items of all pages, and `agents` are those that `asked_by` would find any for.

    `encrypted` counts the runs that may await a person, and whose codec this server lacks.
    """

    items: list[InboxItem]
    more: bool
    next: str | None
    total: int
    agents: list[str]
    encrypted: int


class Agents(BaseModel):
    """`suggestions` and `chat_context` are what the server offers for a new chat. Each is absent if there is none."""

    agents: list[str]
    suggestions: dict[str, list[str]] = {}
    chat_context: dict[str, Any] | None = None


@router.get("/runs", response_model=Runs)
async def list_runs(caller: Reader, query: Annotated[RunsQuery, Query()]) -> Response:
    """A page of runs: open ones, then the latest to end. It lags behind the runs by a moment.

    No run comes on two pages, or is missed, while runs start and end.
    """
    runs, following = await paging.page(reader_of(caller.client), _filter(caller, query), query.limit, query.cursor)
    return caller.respond(Runs(runs=runs, next=following))


@router.get("/usage")
async def get_usage(caller: Inspector, query: Annotated[UsageQuery, Query()]) -> Totals:
    """What was spent, with a row for each group. Each model call counts at its own time."""
    reader, wanted = reader_of(caller.client), _filter(caller, query)
    return Totals(rows=await totals.usage(reader, wanted, query.by, caller.client.fair_by))


@router.get("/totals")
async def get_totals(caller: Inspector, query: Annotated[TotalsQuery, Query()]) -> ListedTotals:
    """What the rows of `/runs` add up to under the same filters, on all of its pages. Nothing counts twice."""
    rows, more = await of_listing.totals(reader_of(caller.client), _filter(caller, query), query.by)
    return ListedTotals(rows=rows, more=more)


@router.get("/pending", response_model=Inbox)
async def list_pending(caller: Reader, query: Annotated[PendingQuery, Query()]) -> Response:
    """A page of what awaits a person, the oldest first. Each item comes once, with the `run_id` to decide it at."""
    words = (query.search or "").casefold().split()

    def is_wanted(whole: InboxItem) -> bool:
        item = caller.view.of(whole)  # Otherwise a search would tell a customer what is inside.
        is_asker = query.asked_by in (None, item.agent, item.run_agent)
        text = _searched_text(item) if words else ""
        return is_asker and query.kind in (None, item.kind) and all(word in text for word in words)

    page = await inbox_pages.page(caller.client, _filter(caller, query), is_wanted, query.limit, query.cursor)
    seen = map(caller.view.of, (*page.listed, *page.items))
    agents = sorted({name for item in seen for name in (item.agent, item.run_agent) if name})
    counts = {"total": page.total, "encrypted": page.encrypted}
    return caller.respond(Inbox(items=page.items, more=bool(page.next), next=page.next, agents=agents, **counts))


def _searched_text(item: InboxItem) -> str:
    labels = (f"{name}={value}" for name, value in item.labels.items())
    arguments = to_json(item.arguments or {}).decode()
    return " ".join((item.run_id, item.run_agent, item.agent, item.tool, item.reason, arguments, *labels)).casefold()


@router.get("/agents", response_model_exclude_defaults=True)
async def list_agents(caller: Reader) -> Agents:
    """The agents of the caller's recent runs, and if it may inspect, those that the server was told of."""
    names, new_chats = sorted(await _agents_of(caller)), caller.service.new_chats
    return Agents(
        agents=names,
        suggestions={name: texts for name, texts in new_chats.suggestions.items() if name in names},
        chat_context=None if caller.principal.is_confined else new_chats.context,
    )


async def _agents_of(caller: Caller) -> set[str]:
    if caller.principal.agents is not None:
        return set(caller.principal.agents)
    recent, _ = await paging.page(reader_of(caller.client), _filter(caller, RunsQuery(top_level=True)), RECENT, None)
    offered = {*caller.service.agents, *caller.service.new_chats.suggestions} if caller.view.has_inside else set()
    return offered | {run.agent for run in recent if run.agent and caller.view.shows(run)}


def _filter(caller: Caller, query: _Whose) -> filters.Filter:
    agents = caller.principal.agents
    if query.agent is not None:
        caller.check_agent(query.agent)
    fields = query.model_dump(
        include={"state", "ending", "since", "until", "top_level", "id_prefix", "failed", "turn_ending"}
    )
    # A sub-agent's row doesn't say whose run is at the top, and it is part of that run's inside.
    if agents is not None or not caller.view.has_inside:
        fields["top_level"] = True
    wanted = filters.only(query.agent) or (None if agents is None else frozenset(agents))
    return filters.Filter(wanted, labels=caller.labels(read_labels(query.label)), **fields)


def read_labels(pairs: list[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name, equals, value in (pair.partition("=") for pair in pairs):
        if not equals:
            raise ConfigError(f"A label is given as NAME=VALUE, not {name!r:.80}.")
        if labels.setdefault(name, value) != value:
            raise ConfigError(f"The label {name!r:.80} is given twice, and a run has only one value for it.")
    return labels
