"""Runs on a timetable, by Temporal's own schedules."""

from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo

from temporalio import client as temporal
from temporalio.client import ScheduleOverlapPolicy as Policy
from temporalio.common import Priority, RawValue, TypedSearchAttributes
from temporalio.service import RPCError, RPCStatusCode

from endstop.exceptions import ConfigError, RunNotFoundError, ServerError
from endstop.records.budget import Duration, seconds
from endstop.records.data import Data
from endstop.runs.reading import decoding
from endstop.runs.reading.patience import patiently
from endstop.runs.starting import clock_changes
from endstop.runs.starting.new_run import NewRun
from endstop.workflows.display import title
from endstop.workflows.index import MEMO, Entry, first_entry
from endstop.workflows.wire import WORKFLOW, pack, unpack

Overlap = Literal["skip", "queue", "allow", "cancel"]
POLICIES: dict[Overlap, Policy] = {
    "skip": Policy.SKIP,
    "queue": Policy.BUFFER_ONE,
    "allow": Policy.ALLOW_ALL,
    "cancel": Policy.CANCEL_OTHER,
}


class ScheduleSummary(Data):
    """A schedule. `when` is its cron line or its interval, and `runs` has the ids of its latest runs, oldest first."""

    id: str
    agent: str
    when: str
    overlap: Overlap
    paused: bool
    next_at: datetime | None
    runs: tuple[str, ...]


class ScheduleHandle:
    """A schedule, by its id. Any method may raise the errors below.

    Raises:
        RunNotFoundError: No schedule of Endstop's has this id.
        ServerError: The Temporal server can't be reached, or it refused the request.
    """

    def __init__(self, client: temporal.Client, id: str) -> None:
        self.id = id
        self._handle = client.get_schedule_handle(id)

    def __repr__(self) -> str:
        return f"<schedule {self.id}>"

    async def describe(self) -> ScheduleSummary:
        """Return the schedule as it is now."""
        with _translated(self.id):
            found = await patiently(self._handle.describe)
        schedule, facts = found.schedule, unpack(dict, await _memo(found))
        started = [each.action for each in found.info.recent_actions]
        return ScheduleSummary(
            id=self.id,
            agent=facts.get("agent", ""),
            when=facts.get("when", ""),
            overlap=next((name for name, policy in POLICIES.items() if policy == schedule.policy.overlap), "skip"),
            paused=schedule.state.paused,
            next_at=None if schedule.state.paused else next(iter(found.info.next_action_times), None),
            runs=tuple(
                each.workflow_id for each in started if isinstance(each, temporal.ScheduleActionExecutionStartWorkflow)
            ),
        )

    async def pause(self) -> None:
        """Start no more runs until `resume()`. A run that has begun goes on."""
        await self.describe()  # Another program's schedule must not be touched.
        with _translated(self.id):
            await patiently(self._handle.pause)

    async def resume(self) -> None:
        """Start runs again. The times that passed meanwhile are not made up for."""
        await self.describe()
        with _translated(self.id):
            await patiently(self._handle.unpause)

    async def trigger(self) -> None:
        """Start a run now, under the schedule's rule for overlap. Returns once the server has the request."""
        await self.describe()
        with _translated(self.id):
            await patiently(self._handle.trigger)

    async def delete(self) -> None:
        """Remove the schedule. Its runs stay, and one that has begun goes on."""
        await self.describe()
        with _translated(self.id):
            await patiently(self._handle.delete)


class Timetable(NamedTuple):
    spec: temporal.ScheduleSpec
    in_words: str
    overlap: Policy


def timetable(cron: str | None, every: Duration | None, timezone: str, overlap: Overlap) -> Timetable:
    """Return the times that these arguments of `Client.schedule` mean, or raise a `ConfigError`."""
    if overlap not in POLICIES:
        raise ConfigError(f"There is no overlap rule {overlap!r}. There are: {', '.join(POLICIES)}.")
    if (cron is None) == (every is None):
        raise ConfigError('Give a schedule either cron, such as "0 3 * * *", or every, such as timedelta(hours=1).')
    try:
        zone = ZoneInfo(timezone)
    except (LookupError, ValueError, TypeError, OSError):
        raise ConfigError(f"There is no time zone {timezone!r}. Give a name such as 'Europe/Paris'.") from None
    if cron is None:
        if timezone != "UTC":
            raise ConfigError("An interval knows no time zone. For a time of day, give cron.")
        if (interval := seconds(every, "A schedule's every")) < 1:
            raise ConfigError("A schedule's runs must be at least a second apart.")
        spec = temporal.ScheduleSpec(intervals=[temporal.ScheduleIntervalSpec(timedelta(seconds=interval))])
        return Timetable(spec, f"every {timedelta(seconds=interval)}", POLICIES[overlap])
    # Temporal takes a sixth field for the year, where many crons have seconds first.
    if not isinstance(cron, str) or not (len(cron.split()) == 5 or cron.startswith("@")):
        raise ConfigError(f"A cron line has five fields, minute to weekday, as in '0 3 * * *': not {cron!r}.")
    if len(fields := cron.split()) == 5 and {fields[2], fields[4]}.isdisjoint(("*", "?")):
        raise ConfigError(
            f"{cron!r} limits both the day and the weekday, which Temporal reads as 'and'. Make two schedules."
        )
    spec = clock_changes.spec_of(cron, zone, datetime.now(zone).year)
    return Timetable(spec, f"{cron} {timezone}", POLICIES[overlap])


def build(
    new: NewRun, times: Timetable, task_queue: str, priority: Priority, attributes: TypedSearchAttributes | None
) -> temporal.Schedule:
    action = temporal.ScheduleActionStartWorkflow(
        WORKFLOW,
        pack(new.request),
        id=new.id,
        task_queue=task_queue,
        memo={MEMO: pack(first_entry(new.request).model_dump() | {"when": times.in_words})},
        priority=priority,
        typed_search_attributes=attributes or TypedSearchAttributes.empty,
        static_summary=title(new.request.agent, new.request.input),
    )
    return temporal.Schedule(action=action, spec=times.spec, policy=temporal.SchedulePolicy(overlap=times.overlap))


async def create(client: temporal.Client, id: str, schedule: temporal.Schedule) -> bool:
    """Return False, and change nothing, if a schedule has this id already."""
    with _translated(id), suppress(temporal.ScheduleAlreadyRunningError):
        await patiently(lambda: client.create_schedule(id, schedule))
        return True
    return False


async def update(client: temporal.Client, id: str, schedule: temporal.Schedule) -> None:
    def updated(old: temporal.ScheduleUpdateInput) -> temporal.ScheduleUpdate:
        schedule.state = old.description.schedule.state  # A deploy must not undo an operator's pause.
        return temporal.ScheduleUpdate(schedule)

    with _translated(id):
        await patiently(lambda: client.get_schedule_handle(id).update(updated))


async def find(client: temporal.Client, id: str) -> Entry | None:
    """Return the agent and labels of the schedule with this id, if there is one. Another program's is an error."""
    try:
        with _translated(id):
            found = await patiently(client.get_schedule_handle(id).describe)
    except RunNotFoundError:
        return None
    try:
        return unpack(Entry, await _memo(found))
    except RunNotFoundError as error:
        raise ConfigError(f"{error} Use another id.") from None


async def _memo(found: temporal.ScheduleDescription) -> RawValue:
    action = found.schedule.action
    if not isinstance(action, temporal.ScheduleActionStartWorkflow) or action.workflow != WORKFLOW:
        raise RunNotFoundError(f"The schedule {found.id!r} starts another kind of workflow, not a run.")
    memo = found.raw_description.schedule.action.start_workflow.memo.fields[MEMO]
    return await decoding.opened(found.data_converter, memo, f"The schedule {found.id!r}")


async def every_schedule(client: temporal.Client) -> AsyncIterator[ScheduleSummary]:
    async for id in listed_ids(client):
        with suppress(RunNotFoundError):  # The list lags behind a deletion.
            yield await ScheduleHandle(client, id).describe()


async def listed_ids(client: temporal.Client) -> AsyncIterator[str]:
    with _translated(""):
        listed = await patiently(client.list_schedules)
        while found := await patiently(lambda: anext(listed, None)):
            if getattr(found.schedule and found.schedule.action, "workflow", WORKFLOW) == WORKFLOW:
                yield found.id


@contextmanager
def _translated(id: str) -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status == RPCStatusCode.NOT_FOUND:
            raise RunNotFoundError(f"There is no schedule {id!r}.") from error
        if error.status == RPCStatusCode.INVALID_ARGUMENT:
            raise ConfigError(f"Temporal refuses the schedule {id!r}: {error.message}") from error
        raise ServerError(f"The Temporal server failed a request on schedules: {error.message}") from error
