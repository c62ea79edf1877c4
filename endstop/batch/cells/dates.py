"""A column of dates, of dates with times, or of times of day."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone
from typing import NamedTuple

from endstop.batch.cells.column import Column

# In English, German, French, Spanish, Italian, Portuguese, Dutch and the Scandinavian languages, with no accents.
MONTHS = (
    "january januari janner janvier enero gennaio janeiro",
    "february februari fevrier febrero febbraio fevereiro",
    "march marz mrz mars marzo marco maart mrt marts",
    "april avril abril aprile",
    "may mai mayo maggio maio mei maj",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august aout agosto augustus augusti",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember decembre diciembre dicembre dezembro desember",
)
WEEKDAYS = (
    "monday tuesday wednesday thursday friday saturday sunday montag dienstag mittwoch donnerstag freitag samstag "
    "sonntag lundi mardi mercredi jeudi vendredi samedi dimanche lunes martes miercoles jueves viernes sabado domingo "
    "lunedi martedi mercoledi giovedi venerdi sabato domenica segunda terca quarta quinta sexta maandag dinsdag "
    "woensdag donderdag vrijdag zaterdag zondag mandag tisdag tirsdag onsdag torsdag fredag lordag lørdag sondag søndag"
)
FILLERS = {
    "de",
    "del",
    "den",
    "of",
    "the",
    "at",
    "um",
    "a",
    "as",
    "om",
    "kl",
    "feira",
    "st",
    "nd",
    "rd",
    "th",
    "er",
    "t",
}

CLOCK = re.compile(
    r"""
    (?P<half_before>[ap]m\ )?
    (?<![\d:])(?P<hour>\d\d?)(?=:|\ ?[ap]\.?\ ?m\b)
    (?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d+))?)?)?
    \ ?(?P<half>[ap]\.?\ ?m\.?|uhr)?
    \ ?(?P<utc>z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>\d\d))?)?$
    """,
    re.VERBOSE | re.ASCII,
)
# The halves of the day in Japanese, Chinese and Korean, which come before the time.
HALVES = {"午前": "am", "上午": "am", "오전": "am", "午後": "pm", "下午": "pm", "오후": "pm"}
DAY_FIRST, MONTH_FIRST = "day first", "month first"
# Spreadsheets disagree on the century of these years, when they are written with two digits.
DISPUTED_YEARS = range(2030, 2050)
# A Unix time of the years since 1973 has at least so many digits.
UNIX_DIGITS = 9
AS_ISO = "Format the column as YYYY-MM-DD, and save the file again."


class Written(NamedTuple):
    """`days` has the date that a cell means in each order that it can have.

    `if_year_first` is what 19/03/26 means in Japan. That is never taken, but it can make a column unclear.
    """

    days: dict[str, date]
    clock: time | None = None
    has_short_year: bool = False
    is_dotted: bool = False
    if_year_first: date | None = None


def read(column: Column, formats: Collection[str]) -> dict[int, str]:
    """Each cell that holds a date or a time, in ISO 8601. `formats` are those that the field's JSON Schema allows."""
    cells = {line: _simplified(cell) for line, cell in column.cleaned().items()}
    if not {"date", "date-time"} & set(formats):
        clocks = {line: _split(cell) for line, cell in cells.items()}
        return {line: clock.isoformat() for line, (rest, clock) in clocks.items() if clock and not rest}
    written = {line: found for line, cell in cells.items() if (found := _written(cell))}
    for line, cell in cells.items():
        if (
            line not in written
            and (number := re.fullmatch(r"-?(\d+)([.,]\d+)?", cell))
            and len(number[1]) < UNIX_DIGITS
        ):
            cause = "is a number. If it counts a spreadsheet's days, it doesn't say from which year."
            raise column.error(line, f"{column.cells[line]} {cause} {AS_ISO}")
    days = _days(column, written) if written else {}
    return {line: _in_iso(day, written[line].clock, formats) for line, day in days.items()}


def _in_iso(day: date, clock: time | None, formats: Collection[str]) -> str:
    if "date" in formats and (clock is None or (clock == time() and "date-time" not in formats)):
        return day.isoformat()
    return datetime.combine(day, clock or time()).isoformat()


def _days(column: Column, written: Mapping[int, Written]) -> dict[int, date]:
    orders = column.agreed({line: each.days for line, each in written.items()}, "differ in where the month is")
    unclear = [line for line, each in written.items() if len({each.days[order] for order in orders}) > 1]
    # No locale puts points between a month and a day that follows it.
    if line := next((line for line in unclear if not written[line].is_dotted), None):
        meanings = " or ".join(str(written[line].days[order]) for order in sorted(orders))
        raise column.error(line, f"{column.cells[line]} may be {meanings}, and no other row says which. {AS_ISO}")
    order = DAY_FIRST if DAY_FIRST in orders else MONTH_FIRST
    days = {line: each.days[order] for line, each in written.items()}
    short = {line: each for line, each in written.items() if each.has_short_year}
    for line in short:
        if (year := days[line].year) in DISPUTED_YEARS:
            raise column.error(line, f"The year of {column.cells[line]} may be {year - 100} or {year}. {AS_ISO}")
    rivals = {line: each.if_year_first for line, each in short.items() if each.if_year_first}
    differing = [line for line, rival in rivals.items() if rival != days[line]]
    if differing and len(rivals) == len(short) and not _is_likelier([days[line] for line in rivals], rivals.values()):
        line = differing[0]
        raise column.error(line, f"{column.cells[line]} may be {days[line]} or {rivals[line]}. {AS_ISO}")
    return days


def _is_likelier(ours: Collection[date], rivals: Collection[date]) -> bool:
    """Days that are mistaken for years scatter a column over three decades, and move it away from the present."""

    def distance(days: Collection[date]) -> int:
        return sum(abs((day - date.today()).days) for day in days)

    return len({day.year for day in ours}) < len({day.year for day in rivals}) and distance(ours) < distance(rivals)


def _simplified(cell: str) -> str:
    for word, half in HALVES.items():
        cell = re.sub(rf" ?{word} ?", f" {half} ", cell)
    cell = re.sub(r"(\d{4}) ?[年년] ?(\d+) ?[月월] ?(\d+) ?[日일]", r"\1-\2-\3", cell)
    bare = "".join(each for each in unicodedata.normalize("NFD", cell.lower()) if not unicodedata.combining(each))
    # Finnish and Danish have points in a time. It is known for one by the year before it.
    bare = re.sub(r"(?<=\d{4} )\d\d?(\.\d\d){1,2}$", lambda found: found[0].replace(".", ":"), bare)
    compact = re.fullmatch(r"((?:19|20)\d\d)(\d\d)(\d\d)(?:t?(\d\d)(\d\d)(\d\d)?(z)?)?", bare, re.ASCII)
    if compact and 1 <= int(compact[2]) <= 12:
        year, month, day, hour, minute, second, zone = compact.groups("")
        return f"{year}-{month}-{day}" + (f" {hour}:{minute}:{second or '00'}{zone}" if hour else "")
    return bare.strip()


def _split(cell: str) -> tuple[str, time | None]:
    """What comes before the time of day, and that time. A cell with no valid time is left whole."""
    if not (found := CLOCK.search(cell)):
        return cell, None
    hour, minute, second, hours, minutes = (
        int(found[part] or 0) for part in ("hour", "minute", "second", "hours", "minutes")
    )
    if (half := (found["half_before"] or found["half"] or "")[:1]) in ("a", "p"):
        if hour > 12:
            return cell, None
        hour = hour % 12 + (12 if half == "p" else 0)
    with suppress(ValueError):
        offset = timedelta(hours=hours, minutes=minutes) * (-1 if found["sign"] == "-" else 1)
        zone = timezone(offset) if found["sign"] else UTC if found["utc"] else None
        microsecond = int((found["fraction"] or "")[:6].ljust(6, "0"))
        return cell[: found.start()].strip(), time(hour, minute, second, microsecond, zone)
    return cell, None


def _written(cell: str) -> Written | None:
    text, clock = _split(cell)
    parts = [part for part in re.findall(r"[0-9]+|[^0-9 ,./'-]+", text) if part not in FILLERS]
    if len(parts) == 4 and len(parts[0]) > 1 and any(name.startswith(parts[0]) for name in WEEKDAYS.split()):
        del parts[0]
    if len(parts) != 3:
        return None
    first, middle, last = parts
    if len(first) == 4 and first.isdecimal():
        days = dict.fromkeys((DAY_FIRST, MONTH_FIRST), _date(first, middle, last))
        return _if_any(Written({}, clock), days)
    found = Written({}, clock, has_short_year=len(last) == 2)
    if not (first.isdecimal() and middle.isdecimal()):
        day = _date(last, middle, first) or _date(last, first, middle)
        return _if_any(found, dict.fromkeys((DAY_FIRST, MONTH_FIRST), day))
    # Hungarian and Korean, which have points and begin with the year, also end with a point.
    is_dotted = "." in text and not re.search("[/-]", text) and not (found.has_short_year and text.endswith("."))
    found = found._replace(is_dotted=is_dotted, if_year_first=None if is_dotted else _date(first, middle, last))
    return _if_any(found, {DAY_FIRST: _date(last, middle, first), MONTH_FIRST: _date(last, first, middle)})


def _if_any(found: Written, days: Mapping[str, date | None]) -> Written | None:
    valid = {order: day for order, day in days.items() if day}
    return found._replace(days=valid) if valid else None


def _date(year: str, month: str, day: str) -> date | None:
    with suppress(ValueError):
        century = {2: 2000 if 2000 + int(year) < DISPUTED_YEARS.stop else 1900, 4: 0}.get(len(year))
        if century is not None and len(day) <= 2 and (number := _month(month)):
            return date(century + int(year), number, int(day))
    return None


def _month(text: str) -> int | None:
    """A month is its number, or three letters or more of its name."""
    if text.isdecimal():
        return int(text) if len(text) <= 2 else None
    named = [number for number, names in enumerate(MONTHS, 1) if f" {text}" in f" {names}"]
    return named[0] if len(named) == 1 and len(text) >= 3 else None
