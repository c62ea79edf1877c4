"""A cron line's times in a zone whose clocks change.

Temporal matches a cron line against the wall clock. So a time that the clocks repeat may run twice, and one that they
skip doesn't run. In the hour before a repeated one, and on a day that has no midnight, it also finds times that the
line doesn't name. Its exclusions go by the wall clock too, and so can't tell the two copies of an hour apart.

So where a change touches a line, we take that day out of the line's calendar, give the day's other hours a calendar of
their own, and name each time around the change as an instant. The zone's rules are still the server's on every other
day. If a country changes them, a time that we named is at worst an hour off, and still runs once.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from temporalio.client import ScheduleCalendarSpec, ScheduleIntervalSpec, ScheduleRange, ScheduleSpec

# How far ahead the changes are worked out. For a line with very many times around a change, the count ends it sooner.
YEARS_AHEAD = 50
MOST_INSTANTS = 2_000
# The years that Temporal's calendars know.
YEARS = range(2000, 2101)
HOUR, WEEK = 3_600, 7 * 86_400

SHORTHANDS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
MONTHS = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
WEEKDAYS = ("sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday")

Numbers = frozenset[int]
ALL_WEEKDAYS = frozenset(range(7))


@dataclass(frozen=True)
class Cron:
    """The values that each field of a cron line allows. Weekday 0 is Sunday."""

    minutes: Numbers
    hours: Numbers
    days: Numbers
    months: Numbers
    weekdays: Numbers

    @property
    def is_hourly(self) -> bool:
        """Such a line means "all the time", so it goes by the hours that pass, and not by the names that they have."""
        return len(self.hours) == 24

    def has_date(self, day: date) -> bool:
        return day.month in self.months and day.day in self.days

    def runs_on(self, day: date) -> bool:
        return self.has_date(day) and day.isoweekday() % 7 in self.weekdays

    def has(self, wall: datetime) -> bool:
        return self.runs_on(wall.date()) and wall.hour in self.hours and wall.minute in self.minutes

    def calendar(self, years: Collection[int] = ()) -> ScheduleCalendarSpec:
        return ScheduleCalendarSpec(
            minute=_ranges(self.minutes),
            hour=_ranges(self.hours),
            day_of_month=_ranges(self.days),
            month=_ranges(self.months),
            day_of_week=_ranges(self.weekdays),
            year=_ranges(years),
        )


class Change(NamedTuple):
    """The Unix time at which a zone's clocks change, and their offsets from UTC on either side, in seconds."""

    at: int
    before: int
    after: int

    def unsafe_hours(self) -> list[datetime]:
        """The wall clock's hours that are skipped or repeated, and the one before those that are repeated."""
        first = self.at + (self.before if self.after > self.before else self.after - HOUR)
        end = self.at + max(self.before, self.after)
        return [_wall(each) for each in range(first - first % HOUR, end, HOUR)]

    def skips_midnight_of(self, day: date) -> bool:
        return _wall(self.at + self.before) <= datetime.combine(day, time()) < _wall(self.at + self.after)


def spec_of(line: str, zone: ZoneInfo, this_year: int) -> ScheduleSpec:
    """The spec that runs once at each of the line's times. If no change touches the line, that is the line itself."""
    as_written = ScheduleSpec(cron_expressions=[line], time_zone_name=zone.key)
    try:
        cron = _parse(line)
    except ValueError:  # It is an interval, or else the server will say what is wrong with it.
        return as_written
    changes = list(_changes(zone, this_year - 1, this_year + YEARS_AHEAD))
    if changes and (same := _in_utc(cron, changes)):
        return ScheduleSpec(calendars=[same.calendar()])

    # For each day that is taken out, the hours that its own calendar leaves to the instants.
    taken_out: defaultdict[date, set[int]] = defaultdict(set)
    instants: set[int] = set()
    for change in changes:
        if len(instants) > MOST_INSTANTS:
            break
        for hour in change.unsafe_hours():
            day = hour.date()
            if cron.runs_on(day) and hour.hour in cron.hours:
                taken_out[day].add(hour.hour)
                for minute in cron.minutes:
                    instants.update(_instants(hour.replace(minute=minute), cron, zone, change))
            elif change.skips_midnight_of(day) and cron.has_date(day) and cron.weekdays != ALL_WEEKDAYS:
                taken_out.setdefault(day, set())  # Temporal would take it for the weekday before.
    if not taken_out:
        return as_written
    return ScheduleSpec(
        calendars=[*_other_days(cron, taken_out), *_other_hours(cron, taken_out)],
        # Intervals count from 1970, so each of these first comes at its instant, and not again for half a century.
        intervals=[ScheduleIntervalSpec(timedelta(seconds=each)) for each in sorted(instants)],
        time_zone_name=zone.key,
    )


def _instants(wall: datetime, cron: Cron, zone: ZoneInfo, change: Change) -> set[int]:
    """When to run for one time of the wall clock, as Unix times."""
    by_old_clock, by_new_clock = (int(wall.replace(tzinfo=zone, fold=fold).timestamp()) for fold in (0, 1))
    is_skipped = by_old_clock > by_new_clock
    if cron.is_hourly:
        return set() if is_skipped else {by_old_clock, by_new_clock}
    if is_skipped and cron.has(_wall(by_old_clock + change.after)):
        return {change.at}  # Or it would fall on another of the line's times, and the two would be one run.
    return {by_old_clock}


def _in_utc(cron: Cron, changes: Sequence[Change]) -> Cron | None:
    """The same times with no zone, if the line names only minutes and no change moves those."""
    if not (cron.is_hourly and len(cron.days) == 31 and len(cron.months) == 12 and cron.weekdays == ALL_WEEKDAYS):
        return None
    offsets = {offset // 60 for change in changes for offset in (change.before, change.after)}
    moved = {frozenset((minute - offset) % 60 for minute in cron.minutes) for offset in offsets}
    return replace(cron, minutes=moved.pop()) if len(moved) == 1 else None


def _other_days(cron: Cron, taken_out: Collection[date]) -> Iterator[ScheduleCalendarSpec]:
    """The line, without these days. Years in which a month loses the same days share a calendar."""
    touched = cron.months & {day.month for day in taken_out}
    if untouched := cron.months - touched:
        yield replace(cron, months=untouched).calendar()
    lost: defaultdict[tuple[int, int], set[int]] = defaultdict(set)
    for day in taken_out:
        lost[day.year, day.month].add(day.day)
    years: defaultdict[Cron, list[int]] = defaultdict(list)
    for month in sorted(touched):
        for year in YEARS:
            if days := cron.days - lost[year, month]:
                years[replace(cron, months=frozenset([month]), days=days)].append(year)
    yield from (part.calendar(its_years) for part, its_years in years.items())


def _other_hours(cron: Cron, taken_out: dict[date, set[int]]) -> Iterator[ScheduleCalendarSpec]:
    years: defaultdict[Cron, list[int]] = defaultdict(list)
    for day, unsafe in taken_out.items():
        if cron.runs_on(day) and (hours := cron.hours - unsafe):
            part = Cron(cron.minutes, hours, frozenset([day.day]), frozenset([day.month]), ALL_WEEKDAYS)
            years[part].append(day.year)
    yield from (part.calendar(its_years) for part, its_years in years.items())


def _changes(zone: ZoneInfo, first_year: int, last_year: int) -> Iterator[Change]:
    """`zoneinfo` doesn't list them, so each week in which the offset changes is halved until the second is found."""

    def offset(at: int) -> int:
        return int((datetime.fromtimestamp(at, zone).utcoffset() or timedelta()).total_seconds())

    start, end = (int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) for year in (first_year, min(last_year, YEARS[-1])))
    for early in range(start, end, WEEK):
        late = early + WEEK
        if (before := offset(early)) != (after := offset(late)):
            while late - early > 1:
                middle = (early + late) // 2
                early, late = (middle, late) if offset(middle) == before else (early, middle)
            yield Change(late, before, after)


def _wall(seconds: int) -> datetime:
    return datetime(1970, 1, 1) + timedelta(seconds=seconds)


def _ranges(numbers: Collection[int]) -> list[ScheduleRange]:
    starts = sorted(each for each in numbers if each - 1 not in numbers)
    ends = sorted(each for each in numbers if each + 1 not in numbers)
    return [ScheduleRange(start, end) for start, end in zip(starts, ends, strict=True)]


def _parse(line: str) -> Cron:
    """Read a line as Temporal does, or raise a `ValueError`."""
    line = line.partition("#")[0].strip()
    minutes, hours, days, months, weekdays = SHORTHANDS.get(line, line).lower().split()
    return Cron(
        _field(minutes, 0, 59),
        _field(hours, 0, 23),
        _field(days, 1, 31),
        _field(months, 1, 12, MONTHS, letters=3),
        frozenset(each % 7 for each in _field(weekdays, 0, 7, WEEKDAYS, letters=2)),
    )


def _field(text: str, least: int, most: int, names: Sequence[str] = (), letters: int = 0) -> Numbers:
    """A value is a number, or at least so many `letters` of one of the `names`."""

    def value(word: str) -> int:
        named = [number for number, name in enumerate(names, least) if len(word) >= letters and name.startswith(word)]
        return named[0] if named else int(word)

    allowed: set[int] = set()
    for part in text.split(","):
        if not (found := re.fullmatch(r"(?:[*?]|(\w+)(?:-(\w+))?)(?:/(\d+))?", part)):
            raise ValueError(part)
        first, last, step = found.groups()
        start = value(first) if first else least
        end = value(last) if last else start if first and not step else most
        if not least <= start <= end <= most:
            raise ValueError(part)
        allowed.update(range(start, end + 1, int(step or 1)))
    return frozenset(allowed)
