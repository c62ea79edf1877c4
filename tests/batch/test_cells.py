"""Numbers, dates and booleans as spreadsheets write them."""

import csv
import json
from datetime import date, datetime, time
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, BeforeValidator, Field, StrictBool, create_model

from endstop import AgentConfig, ConfigError
from endstop.batch import identity, read_items
from endstop.runs.starting.new_run import content_of

MARCH = "2026-03-19"


@pytest.fixture
def read(tmp_path):
    """The values that the model is shown for one column of cells."""

    def read(kind, cells, delimiter=",", name="value"):
        schema = create_model("Row", note=str, **{name: kind})
        agent = AgentConfig(name="desk", model="ollama/unused", input_schema=schema)
        with (path := tmp_path / "rows.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([["note", name], *(["1,234", cell] for cell in cells)])
        rows = [json.loads(content_of(agent, item.input).text) for item in read_items(path, agent=agent)]
        assert {row["note"] for row in rows} == {"1,234"}
        return [row[name] for row in rows]

    return read


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("cells", "value"),
    [
        ("1234.50|1234,50|1,234.50|1.234,50|1 234,50|1\u00a0234,50|1\u202f234,5|1'234.50|1\u2019234.50", "1234.5"),
        ("$1,234.50| $ 1,234.50 |1.234,50 €|€ 1.234,50|R$ 1.234,50|CHF 1'234.50|1 234,50 zł|kr. 1.234,50", "1234.5"),
        ("1,234.50 USD|+1234,5|1.2345E+03|1,2345E+03|\uff11\uff12\uff13\uff14\uff0e\uff15|\u200f1,234.50", "1234.5"),
        ("-1,234.50|\u22121234,5|(1,234.50)|1.234,50-|-$1,234.50|($1,234.50)|$ (1,234.50)|€ -1.234,50", "-1234.5"),
        ("1,234,567|1.234.567|1 234 567|₹12,34,567|Rs.1,234,567|1.234.567,-|1.234.567,- €", "1234567"),
        ("0,125|0.125|,125|12.5%|12,5 %|%12,5", "0.125"),
        ("$ -|- €|0,00", "0"),
    ],
)
def test_a_number_with_one_meaning_is_read(read, cells, value, delimiter):
    for cell in cells.split("|"):
        assert Decimal(read(Decimal, [cell], delimiter)[0]) == Decimal(value), cell
        assert read(float, [cell], delimiter) == [float(value)], cell


@pytest.mark.parametrize(
    ("kind", "cells", "delimiter", "values"),
    [
        (float, ["1,234", "5.5"], ",", [1234, 5.5]),
        (float, ["1,234", "5,5"], ",", [1.234, 5.5]),
        (float, ["1.234", "5,5"], "\t", [1234, 5.5]),
        (float, ["1.234", "5.5"], ";", [1.234, 5.5]),
        (float, ["1.234", "12"], ",", [1.234, 12]),
        (float, ["$1,234", "12"], ",", [1234, 12]),
        (int, ["1,234", "12"], ",", [1234, 12]),
        (int, ["1,000", "12"], ",", [1000, 12]),
        (int, ["1,000", "2,000"], ",", [1000, 2000]),
        (int, ["1.000", "12"], ";", [1000, 12]),
        (int, ["1.234", "2.000"], ";", [1234, 2000]),
        (int, ["12,345,678,901,234,567,891.00", "1.2E+03"], ",", [12345678901234567891, 1200]),
        (int, ["15%", "100%"], ",", [15, 100]),
        (Annotated[float, Field(le=100)], ["7,5 %", "0"], ";", [7.5, 0]),
        (Annotated[float, "A percentage.", Field(le=1)], ["7%"], ",", [0.07]),
        (float | None, ["1234,5", ""], ";", [1234.5, None]),
        (int | Literal["unknown"], ["1 200", "unknown"], ";", [1200, "unknown"]),
        (float | str, ["1,234"], ",", ["1,234"]),
        (date, ["03/04/2026", "19/03/2026"], ",", ["2026-04-03", MARCH]),
        (date, ["03/04/2026", "3/19/2026", MARCH], ",", ["2026-03-04", MARCH, MARCH]),
        (date, ["03/03/2026"], ",", ["2026-03-03"]),
        (date, ["03.04.2026"], ";", ["2026-04-03"]),
        (date, ["19/03/26", "02/04/26", "05/11/25"], ",", [MARCH, "2026-04-02", "2025-11-05"]),
        (date, ["3/19/85"], ",", ["1985-03-19"]),
        (datetime, ["3/19/2026 12:05 AM", "3/20/2026"], ",", [f"{MARCH}T00:05:00", "2026-03-20T00:00:00"]),
        (datetime, ["1773930600"], ",", [f"{MARCH}T14:30:00Z"]),
        (time, ["2:30 PM", "9:05", "12:00:01 am", "14:30 Uhr"], ",", ["14:30:00", "09:05:00", "00:00:01", "14:30:00"]),
        (bool, ["TRUE", "FALSCH", "Vrai", "FAŁSZ", "ИСТИНА", "0"], ";", [True, False] * 3),
        (StrictBool, ["TRUE", "no"], ",", [True, False]),
    ],
)
def test_a_column_is_read_as_a_whole(read, kind, cells, delimiter, values):
    assert read(kind, cells, delimiter) == values


def test_a_field_that_is_named_for_percent_counts_in_percent(read):
    assert read(float, ["12.5%"], name="discount_pct") == [12.5]


@pytest.mark.parametrize(
    "cell",
    [
        *("2026/03/19", "2026/3/19", "2026. 03. 19.", "20260319", "2026年3月19日", "2026년 3월 19일", "2026-Mar-19"),
        *("19.03.2026", "19.03.26", "19. 3. 2026", "19/03/2026", "19-03-2026", "3/19/2026", "3/19/26", "3/19/26 0:00"),
        *("19 Mar 2026", "19-Mar-26", "Mar 19, 2026", "Thursday, March 19, 2026", "March 19th, 2026", "19/mars/26"),
        *("Donnerstag, 19. März 2026", "19. Mrz 26", "19 de marzo de 2026", "quinta-feira, 19 de março de 2026"),
    ],
)
def test_a_date_with_one_meaning_is_read(read, cell):
    assert read(date, [cell]) == [MARCH]
    assert read(datetime, [cell]) == [f"{MARCH}T00:00:00"]


@pytest.mark.parametrize(
    ("cells", "rest"),
    [
        ("19.03.2026 14:30|3/19/26 2:30 PM|3/19/2026 2:30:00\u202fPM|19/03/2026, 2:30 p. m.|19.3.2026 14.30", ""),
        ("Mar 19, 2026 at 2:30 PM|2026/3/19 午後2:30|2026. 3. 19 오후 2:30:00|20260319143000", ""),
        ("2026/03/19 14:30:00 UTC|20260319T143000Z", "Z"),
        ("2026-03-19 14:30:00 +0100|19 Mar 2026 14:30 GMT+1", "+01:00"),
        ("19.03.2026 14:30:00,25", ".250000"),
    ],
)
def test_a_date_with_a_time_is_read(read, cells, rest):
    for cell in cells.split("|"):
        assert read(datetime, [cell]) == [f"{MARCH}T14:30:00{rest}"], cell


@pytest.mark.parametrize(
    ("kind", "cells", "delimiter", "cause"),
    [
        (float, ["12", "1,234"], ",", "line 3: value: The comma in 1,234 may group thousands"),
        (float, ["1,234"], ";", "The comma in 1,234 may group thousands"),
        (float, ["1.234"], ";", "The point in 1.234 may group thousands"),
        (float, ["1.234 €"], ",", "may group thousands"),
        (float, ["950", "12.500"], ",", "The point in 12.500 may group thousands"),
        (int, ["1.000"], "\t", "may group thousands"),
        (int, ["1,234"], ";", "may group thousands.*Write 1234, and"),
        (float, ["1,000", "12"], ",", "Write 1000 or 1, whichever"),
        (float, ["1.5", "7", "2,5"], ";", "line 4: value: 2,5 and 1.5 on line 2 have different decimal marks"),
        (float, ["$5", "5 €"], ",", "aren't in the same unit"),
        (float, ["5", "5%"], ",", "aren't in the same unit"),
        (Annotated[float, "The tax, in percent."], ["19%"], ",", "as a fraction or in percent"),
        (int, ["1.23457E+15"], ",", "has lost its last digits"),
        (int, ["12,5"], ";", "valid integer"),
        *((float, [cell], ",", "valid number") for cell in ("5 M€", "5 KGS", "12,34,5", "-", "#N/A", "50¢", "10²")),
        (date, ["03/04/2026", "05/04/2026"], ",", "line 2: value: 03/04/2026 may be 2026-04-03 or 2026-03-04"),
        (date, ["19/03/2026", "03/19/2026"], ",", "line 3: .* on line 2 differ in where the month is"),
        (date, ["26/03/19", "26/03/20"], ",", "26/03/19 may be 2019-03-26 or 2026-03-19"),
        (date, ["3/19/45"], ",", "may be 1945 or 2045"),
        (datetime, ["46100.5"], ",", "46100.5 is a number"),
        (date, ["19.03.2026 14:30"], ",", "zero time"),
        *((date, [cell], ",", "valid date") for cell in ("31.02.2026", "Mar-26", "before 19.03.2026", "19 jui 2026")),
        (datetime, ["3/19/2026 2:30 PM EST"], ",", "valid datetime"),
        (bool, ["maybe"], ",", "valid boolean"),
    ],
)
def test_what_has_two_meanings_or_none_is_refused_with_the_cause(read, kind, cells, delimiter, cause):
    with pytest.raises(ConfigError, match=cause):
        read(kind, cells, delimiter)


def test_a_validator_that_reads_a_column_itself_is_given_it_as_written(read):
    american = BeforeValidator(lambda text: datetime.strptime(text, "%m/%d/%Y").date())
    assert read(Annotated[date, american], ["03/04/2026"]) == ["2026-03-04"]
    assert read(Annotated[date, BeforeValidator(str.strip)], ["19.03.2026"]) == [MARCH]


class Order(BaseModel):
    total: float
    count: int
    due: datetime
    paid: bool


def items_of(tmp_path, rows):
    (path := tmp_path / "orders.csv").write_text(f"total,count,due,paid\n{rows}")
    return read_items(path, agent=AgentConfig(name="desk", model="ollama/unused", input_schema=Order))


def test_a_decimal_comma_in_one_column_casts_doubt_on_a_point_in_another(tmp_path):
    with pytest.raises(ConfigError, match=r"total: The point in 1\.234 may group thousands"):
        items_of(tmp_path, "1.234,1,19.03.2026,WAHR")


def test_a_row_that_an_earlier_release_read_keeps_its_run_id_beside_rows_that_it_refused(tmp_path):
    first, _ = items_of(tmp_path, '1.50E3,007,2026-03-19 14:30,TRUE\n"1,234.50",1 200,19 Mar 2026,WAHR')
    assert first.input == {"total": "1.50E3", "count": "007", "due": "2026-03-19 14:30", "paid": "TRUE"}
    assert identity.of_run("b", first) == "b-ac9f4515d0c4aa7f"
