"""Finding runs by what each has told the server. Search attributes narrow a query, and the memo decides."""

import asyncio
import base64
import logging
import re
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, get_args

from temporalio.client import Client, WorkflowExecution, WorkflowFailureError
from temporalio.client import WorkflowExecutionStatus as Status
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from endstop.exceptions import ConfigError, ServerError
from endstop.records.data import Data, digest
from endstop.records.errors import AgentError
from endstop.records.labels import check_labels
from endstop.records.result import AgentResult, RunState
from endstop.records.usage import Usage
from endstop.runs import decoding
from endstop.runs.patience import THROTTLED, patiently
from endstop.tools.base import check_name
from endstop.workflows.index import AGENT, ENDING, LABELS, MEMO, STATE, Entry, Kind, Registered, terms
from endstop.workflows.wire import WORKFLOW, unpack

log = logging.getLogger("endstop")

ENDINGS = ("success", *(kind.model_fields["category"].default for kind in get_args(get_args(AgentError)[0])))

# A run that Temporal ended had no chance to say so.
IMPOSED = {Status.TERMINATED: "terminated", Status.TIMED_OUT: "terminated", Status.FAILED: "internal_error"}
# A page must fit a gRPC message of 4 MB, even if each memo is as large as it may be.
PAGE = 200
# Any other text is left out of a query, and is compared here.
PLAIN = re.compile(r"[A-Za-z0-9_.@:/=-]+")


class RunSummary(Data):
    """A row of `Client.list`. `started_at` is that of the run's latest execution.

    Attributes:
        usage: With its sub-agents that have ended. While the run works it lags by up to half a minute and a step.
            It is None if the run hasn't told any yet.
        parent_id: The run whose sub-agent this is.
        is_readable: False if the run is encrypted and this client lacks its codec. Only what is in search
            attributes is known then.
    """

    id: str
    agent: str
    state: RunState
    ending: str | None
    started_at: datetime
    ended_at: datetime | None
    kind: Kind = "run"
    labels: dict[str, str] = {}  # noqa: RUF012
    usage: Usage | None = None
    parent_id: str | None = None
    is_readable: bool = True


class Found(NamedTuple):
    run: RunSummary
    entry: Entry
    execution: WorkflowExecution


@dataclass(frozen=True)
class Filter:
    """Which runs are wanted. `states` is for those that are in any of several."""

    agents: frozenset[str] | None = None
    state: str | None = None
    ending: str | None = None
    labels: Mapping[str, str] | None = None
    since: datetime | None = None
    until: datetime | None = None
    top_level: bool = False
    states: tuple[str, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        check_filters(self.state, self.ending)
        check_labels(self.labels)
        for agent in self.agents or ():
            check_name(agent, "An agent")
        for name, time in (("since", self.since), ("until", self.until)):
            if time is not None and not (isinstance(time, datetime) and time.utcoffset() is not None):
                raise ConfigError(f"{name} is a datetime with a time zone, as in datetime.now(UTC), not {time!r:.80}.")

    def query(self, registered: Registered) -> str:
        parts = [f"WorkflowType = '{WORKFLOW}'", "ExecutionStatus != 'ContinuedAsNew'"]
        if self.state or self.states or self.ending:
            parts.append(f"ExecutionStatus {'!=' if self.ending or self.state == 'ended' else '='} 'Running'")
        parts += [f"StartTime {sign} '{_text(t)}'" for sign, t in ((">=", self.since), ("<=", self.until)) if t]
        wanted: list[tuple[str, Any]] = []
        if registered.states:
            wanted += [(AGENT.name, self.agents), (STATE.name, self._open_states)]
            wanted += [(ENDING.name, self.ending and [self.ending])]
        if registered.labels and self.labels:
            wanted += [(LABELS.name, [term]) for term in terms(self.labels) if PLAIN.fullmatch(term)]
        for name, values in wanted:
            if values:  # A run that began before the attribute was registered lacks it.
                parts.append(f"({name} IN ({', '.join(map(repr, sorted(values)))}) OR {name} IS NULL)")
        return " AND ".join(parts)

    def takes(self, run: RunSummary) -> bool:
        return (
            (self.agents is None or run.agent in self.agents)
            and self.state in (None, run.state)
            and (not self.states or run.state in self.states)
            and self.ending in (None, run.ending)
            and (self.labels or {}).items() <= run.labels.items()
            and (self.since is None or self.since <= run.started_at)
            and (self.until is None or run.started_at < self.until)
            and not (self.top_level and (run.parent_id or run.kind == "undo"))
        )

    @property
    def _open_states(self) -> tuple[str, ...]:
        return self.states if self.state in (None, "ended") else (str(self.state),)


def only(agent: str | None) -> frozenset[str] | None:
    return None if agent is None else frozenset([check_name(agent, "An agent")])


def check_filters(state: str | None, ending: str | None) -> None:
    if state in ENDINGS:
        raise ConfigError(f"{state!r} is an ending, and not a state. Filter by ending.")
    for what, given, known in (("state", state, get_args(RunState)), ("ending", ending, ENDINGS)):
        if given is not None and given not in known:
            raise ConfigError(f"There is no {what} {given!r}. There are: {', '.join(known)}.")


async def registered(client: Client) -> Registered:
    """Found by trying a query, since listing the attributes takes rights that a worker may lack."""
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
    rows: list[Found] = []
    following = None
    async with aclosing(find(client, wanted, token)) as pages:
        async for found, token in pages:
            end = skip + limit - len(rows)
            rows, skip = rows + found[skip:end], 0
            if len(found) > end:
                following = _cursor(token, end)
                break
    return [each.run for each in await with_usage(client, rows)], following


async def find(client: Client, wanted: Filter, token: bytes = b"") -> AsyncGenerator[tuple[list[Found], bytes]]:
    """A page at a time, each with the token that asks for it."""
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
        log.warning("%d encrypted runs can't be matched without their codec. Set ENDSTOP_CODEC.", unknown)


async def summarise(execution: WorkflowExecution) -> RunSummary:
    return (await read(execution)).run


async def read(execution: WorkflowExecution) -> Found:
    try:
        raw = await execution.memo_value(MEMO, None, type_hint=RawValue)
        entry, is_readable = unpack(Entry, raw) if raw else Entry(), True
    except Exception:  # A codec may raise anything.
        entry, is_readable = Entry(), False
    indexed, parent = execution.typed_search_attributes, execution.parent_id
    labels = dict(term.split("=", 1) for term in _terms_of(execution) if "=" in term)
    state: Any = indexed.get(STATE) or entry.state
    run = RunSummary(
        id=execution.id,
        agent=indexed.get(AGENT) or entry.agent,
        state=state if execution.status == Status.RUNNING else "ended",
        ending=IMPOSED.get(execution.status or Status.RUNNING) or indexed.get(ENDING) or entry.ending,
        started_at=execution.start_time,
        ended_at=execution.close_time,
        kind=entry.kind,
        labels=entry.labels or labels,
        usage=entry.usage,
        # A team's own workflow may be a run's parent too.
        parent_id=parent if parent and re.fullmatch(rf"{re.escape(parent)}/call_\d+", execution.id) else None,
        is_readable=is_readable,
    )
    return Found(run, entry, execution)


async def with_usage(client: Client, found: list[Found]) -> list[Found]:
    """A run of the first release has its usage only in its result."""

    async def filled(each: Found) -> Found:
        handle = client.get_workflow_handle(each.run.id, run_id=each.execution.run_id, result_type=RawValue)
        with suppress(RPCError, WorkflowFailureError, ValueError):
            usage = unpack(AgentResult, await patiently(handle.result)).usage
            return each._replace(run=each.run.model_copy(update={"usage": usage}))
        return each

    old = [each for each in found if each.run.is_readable and not each.run.usage]
    old = [each for each in old if each.execution.status == Status.COMPLETED]
    known = {each.run.id: each for each in await asyncio.gather(*map(filled, old))}
    return [known.get(each.run.id, each) for each in found]


async def check_agent(execution: WorkflowExecution, agent: str) -> None:
    """A repeated id finds its run, whose result must never pass for that of another agent."""
    if not (run := await summarise(execution)).is_readable:
        await decoding.opened(execution.data_converter, execution.raw_info.memo.fields[MEMO], f"Run {run.id!r}")
    if (owner := run.agent) not in ("", agent):
        raise ConfigError(f"The id {execution.id!r} is taken by a run of agent {owner!r}. Use another id.")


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
    """With a checksum, since Temporal takes a garbled token for a fault of its own, which is tried again and again."""
    text = f"{base64.urlsafe_b64encode(token).decode()}.{place}"
    return f"{text}.{digest(text)}"


def _read_cursor(cursor: str) -> tuple[bytes, int]:
    with suppress(ValueError):
        encoded, place, _ = cursor.split(".")
        if _cursor(token := base64.urlsafe_b64decode(encoded), skip := abs(int(place))) == cursor:
            return token, skip
    raise ConfigError("The cursor isn't one that a listing gave.")


def _is_unknown(found: Found) -> bool:
    return not (found.run.is_readable or _terms_of(found.execution))


def _terms_of(execution: WorkflowExecution) -> Sequence[str]:
    return execution.typed_search_attributes.get(LABELS, ())


def _text(time: datetime) -> str:
    """Within the years that Temporal can compare."""
    time = min(max(time, datetime(1970, 1, 2, tzinfo=UTC)), datetime(2200, 1, 1, tzinfo=UTC))
    return time.astimezone(UTC).isoformat().replace("+00:00", "Z")
