"""Schedules across clock changes, by the server's own list of their times."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from temporalio.api.workflowservice.v1 import ListScheduleMatchingTimesRequest

from endstop.runs.starting.clock_changes import spec_of

MINUTE = timedelta(minutes=1)
YEAR = datetime.now(UTC).year + 1
# Changes at 01:00, 02:00 and 03:00, at midnight in both directions, by half an hour and by two, and at a quarter to.
ZONES = [
    *("America/New_York", "Europe/Paris", "Europe/London", "America/Santiago", "America/Havana", "Africa/Cairo"),
    *("Australia/Lord_Howe", "Antarctica/Troll", "Pacific/Chatham"),
]
# Each line, with its minutes, hours and weekdays.
LINES = {
    "30 1 * * *": ([30], [1], range(1, 8)),
    "15 0,2,23 * * *": ([15], [0, 2, 23], range(1, 8)),
    "0 9 * * SUN": ([0], [9], [7]),
    "@daily": ([0], [0], range(1, 8)),
    "*/30 * * * 5-7": ([0, 30], range(24), [5, 6, 7]),
    "@hourly": ([0], range(24), range(1, 8)),
}


async def times(client, id, start, end):
    asked = ListScheduleMatchingTimesRequest(namespace=client.temporal.namespace, schedule_id=id)
    asked.start_time.FromDatetime(start)
    asked.end_time.FromDatetime(end)
    found = await client.temporal.workflow_service.list_schedule_matching_times(asked)
    return [each.ToDatetime(UTC) for each in found.start_time]


def days_around_changes(zone, year):
    days = [datetime(year, 1, 1, tzinfo=UTC) + timedelta(days=count) for count in range(365)]
    for day in days:
        if day.astimezone(zone).utcoffset() != (day + timedelta(days=1)).astimezone(zone).utcoffset():
            yield day - timedelta(days=2, minutes=-1), day + timedelta(days=3, minutes=1)


def expected(line, zone, start, end):
    """By watching the wall clock, a quarter of an hour at a time."""
    minutes, hours, weekdays = LINES[line]
    is_hourly, step = len(hours) == 24, 15 * MINUTE
    found, now = [], start - MINUTE
    latest = now.astimezone(zone).replace(tzinfo=None)

    def matches(wall):
        return wall.minute in minutes and wall.hour in hours and wall.isoweekday() in weekdays

    while (now := now + step) < end:
        wall = now.astimezone(zone).replace(tzinfo=None)
        if matches(wall) and (is_hourly or wall > latest):
            found.append(now)
        for count in range(0 if is_hourly else (wall - latest) // step - 1):
            if matches(latest + (count + 1) * step):
                found.append(now if matches(wall + count * step) else now + count * step)
        latest = max(latest, wall)
    return sorted(set(found))


@pytest.mark.parametrize("line", LINES)
async def test_each_time_runs_once_and_an_hourly_line_keeps_its_pace(client, line):
    for name in ZONES:
        schedule = await client.schedule("desk", "Go.", id=f"{client.task_queue}-{name}", cron=line, timezone=name)
        zone = ZoneInfo(name)
        for start, end in [*days_around_changes(zone, YEAR), *days_around_changes(zone, YEAR + 20)]:
            assert await times(client, schedule.id, start, end) == expected(line, zone, start, end), name
        await schedule.delete()


async def test_a_year_has_one_run_for_each_time_of_each_day_also_after_a_change_of_the_schedule(client):
    id, zone = client.task_queue, ZoneInfo("America/New_York")
    await client.schedule("desk", "Go.", id=id, cron="0 12 * * *")
    schedule = await client.schedule("desk", "Go.", id=id, cron="30 1,2 * * *", timezone=zone.key)
    start, end = (datetime(year, 1, 1, tzinfo=zone) for year in (YEAR, YEAR + 1))
    walls = [f"{each.astimezone(zone):%H:%M}" for each in await times(client, id, start, end)]
    days = (end - start).days
    assert [walls.count(each) for each in ("01:30", "02:30", "03:30")] == [days, days - 1, 1] and len(walls) == 2 * days
    assert (await schedule.describe()).when == "30 1,2 * * * America/New_York"
    await schedule.delete()


async def test_a_line_with_very_many_times_is_taken(client):
    schedule = await client.schedule("desk", "Go.", id=client.task_queue, cron="* 0-5 * * *", timezone="Europe/Paris")
    assert (await schedule.describe()).next_at
    await schedule.delete()


@pytest.mark.parametrize(
    ("line", "zone"),
    [
        ("30 1 * * *", "Asia/Tokyo"),
        ("0 3 * * *", "Europe/Paris"),
        ("30 1 * * mon-fri", "America/New_York"),
        ("@every 2h", "Europe/Paris"),
        ("0 25 * * *", "Europe/Paris"),
    ],
)
def test_a_line_that_no_change_touches_is_sent_as_it_is(line, zone):
    assert spec_of(line, ZoneInfo(zone), YEAR).cron_expressions == [line]
