"""A column of numbers: decimal points and commas, thousands, currencies, percentages and negative forms."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from endstop.batch.cells.column import Column
from endstop.tools.arguments import Schema

PLAIN = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
AMOUNT = re.compile(
    r"""
    (?P<before>\D*?)
    (?P<digits>(?:(?<![^\W\d])[.,])?[0-9](?:[0-9.,'\ ]*[0-9])?)  # The point of "Rs.500" is no decimal point.
    (?:[.,]-{0,2}(?![^\ )]))?                                    # 12,- is twelve with no cents.
    (?:[eE](?P<exponent>[-+]?[0-9]{1,3}))?
    (?P<after>\D*)
    """,
    re.VERBOSE,
)
# What may stand around the digits, apart from a currency or a percent sign.
SIGNS = {"#": "", "+#": "", "-#": "-", "#-": "-", "(#)": "-"}
# Those that aren't one symbol. Other letters may be a unit or a multiplier, as in "5 KGS" or "5 M€".
CURRENCIES = re.compile(
    r"(US|CA|AU|NZ|HK|MX|NT|[ACRS])\$|\$ ?(US|CA)|(CN|JP)¥|円|元|원"
    r"|(kr|Kr|Fr|SFr|Rs|руб|р|грн|лв)\.?|zł|Kč|Ft|lei|Rp|RM|R|TL"  # noqa: RUF001
    r"|AED|ARS|AUD|BGN|BRL|CAD|CHF|CLP|CNY|COP|CZK|DKK|EGP|EUR|GBP|HKD|HUF|IDR|ILS|INR|ISK|JPY|KRW|MXN|MYR|NGN|NOK|NZD"
    r"|PEN|PHP|PKR|PLN|RMB|RON|RUB|SAR|SEK|SGD|THB|TRY|TWD|UAH|USD|VND|ZAR"
)
# After one of these, a comma and three digits are always thousands.
GROUPED_BY_COMMAS = ("$", "US$", "£", "¥", "\uffe5", "₹", "₩")
# A spreadsheet shows a whole number of twelve digits or more with an exponent, and saves it as it is shown.
SHORTENED_FROM = 11


class Amount(NamedTuple):
    """`values` has the number that the digits mean with each decimal mark that they can have."""

    values: dict[str, Decimal]
    digits: str
    unit: str = ""
    unit_is_first: bool = False
    exponent: int = 0


def read(column: Column, options: list[Schema], field: Schema, *, may_have_commas: bool) -> dict[int, Decimal]:
    """The value of each cell that holds a number.

    Args:
        options: The field's numeric types, with their bounds.
        may_have_commas: Whether the rest of the file suggests a locale that writes a decimal comma.
    """
    amounts = {line: amount for line, cell in column.cleaned().items() if (amount := _amount(cell))}
    if not amounts:
        return {}
    is_whole = all(option["type"] == "integer" for option in options)
    _check_units(column, amounts)
    mark = _decimal_mark(column, amounts, is_whole, may_have_commas)
    values = {line: amount.values[mark] for line, amount in amounts.items()}
    for line, amount in amounts.items():
        if is_whole and amount.exponent >= max(SHORTENED_FROM, len(amount.digits) - 1):
            fix = "Format the column as a number with no decimals, or as text, and save the file again."
            raise column.error(line, f"{column.cells[line]} has lost its last digits. {fix}")
    percent_at = next((line for line, amount in amounts.items() if amount.unit == "%"), None)
    if percent_at and not (is_whole or _counts_in_percent(column, percent_at, options, field)):
        return {line: _hundredth(value) for line, value in values.items()}
    return values


def _amount(cell: str) -> Amount | None:
    if _is_currency(unit := cell.replace("-", "", 1).strip()) and "-" in cell:  # The accounting format's zero.
        return Amount(dict.fromkeys(".,", Decimal(0)), "0", unit)
    if not (found := AMOUNT.fullmatch(cell)):
        return None
    before, after = (found[side].strip("()+- ") for side in ("before", "after"))
    sign = SIGNS.get(re.sub(r"[^-+()#]", "", f"{found['before']}#{found['after']}"))
    unit, digits, exponent = before or after, found["digits"], int(found["exponent"] or 0)
    if sign is None or (before and after) or not (unit in ("", "%") or _is_currency(unit)):
        return None
    values = {mark: Decimal(f"{sign}{plain}E{exponent}") for mark in ".," if (plain := _ungrouped(digits, mark))}
    return Amount(values, digits, unit, bool(before), exponent) if values else None


def _is_currency(text: str) -> bool:
    is_symbol = len(text) == 1 and unicodedata.category(text) == "Sc" and text not in "¢\uffe0"
    return is_symbol or bool(CURRENCIES.fullmatch(text))


def _ungrouped(digits: str, mark: str) -> str | None:
    """The digits with a decimal point and no groups, if they are well formed with `mark` before the decimals."""
    whole, _, decimals = digits.partition(mark)
    is_grouped = re.fullmatch(r"[1-9]\d{0,2}(\D)\d{3}(\1\d{3})*|[1-9]\d?(,\d\d)+,\d{3}", whole)  # Or in lakhs.
    if not (is_grouped or re.fullmatch(r"\d*", whole)) or not re.fullmatch(r"\d*", decimals):
        return None
    return re.sub(r"\D", "", whole) + "." + decimals


def _check_units(column: Column, amounts: Mapping[int, Amount]) -> None:
    """The field gets only the number, so all of its numbers must count the same thing."""
    marked = [(line, amount.unit) for line, amount in amounts.items() if amount.unit]
    if not marked:
        return
    first, unit = marked[0]
    for line, amount in amounts.items():
        # A bare number among prices is one more price. Among percentages, 5 may be 5% or 500%.
        if amount.unit != unit and (amount.unit or (unit == "%" and any(amount.values.values()))):
            other = f"{column.cells[first]} on line {first}"
            fix = "Use one unit for the whole column, or make the field a str."
            raise column.error(line, f"{column.cells[line]} and {other} aren't in the same unit. {fix}")


def _decimal_mark(column: Column, amounts: Mapping[int, Amount], is_whole: bool, may_have_commas: bool) -> str:
    marks = column.agreed({line: each.values for line, each in amounts.items()}, "have different decimal marks")
    unclear = {line: each for line, each in amounts.items() if len({each.values[mark] for mark in marks}) > 1}
    if not unclear:
        return marks.pop()
    # Each of those cells has one separator, with three digits after it. The rest of the file suggests a meaning, but
    # it is taken only if something rules the other out.
    likely, other = (",", ".") if may_have_commas else (".", ",")
    if is_whole:
        # 1,000 is whole either way. But nobody writes a count with three decimals, least of all beside a bare 12.
        is_grouped = all(other in each.digits for each in unclear.values())
        is_count = is_grouped and (not may_have_commas or any(each.digits.isdecimal() for each in amounts.values()))
        is_settled = _are_whole(unclear, likely) and (is_count or not _are_whole(unclear, other))
    elif may_have_commas:
        is_settled = False
    elif all("," in each.digits for each in unclear.values()):
        is_settled = all(each.unit in GROUPED_BY_COMMAS and each.unit_is_first for each in unclear.values())
    else:
        is_settled = _are_plain_decimals(amounts)
    if is_settled:
        return likely
    line, amount = next(iter(unclear.items()))
    name, thousands = "point" if "." in amount.digits else "comma", re.sub(r"\D", "", amount.digits)
    cause = (
        f"The {name} in {column.cells[line]} may group thousands or begin the decimals, and no other row says which."
    )
    # With any other number of decimals than three, it can be read only one way.
    decimal = amount.digits.rstrip("0").rstrip(".,") if amount.digits.endswith("0") else f"{amount.digits}0"
    choice = thousands if is_whole and not decimal.isdecimal() else f"{thousands} or {decimal}, whichever is meant"
    fix = f"Write {choice}, and save the column with no separator between thousands."
    raise column.error(line, f"{cause} {fix}")


def _are_whole(amounts: Mapping[int, Amount], mark: str) -> bool:
    return all(each.values[mark] == each.values[mark].to_integral_value() for each in amounts.values())


def _are_plain_decimals(amounts: Mapping[int, Amount]) -> bool:
    """Whether 1.234 is what it is in JSON. It may not be if it is money, or if the column is like 950 and 12.500.

    A format that keeps a last zero would have written 950.000, so that one more likely groups thousands.
    """
    if any("," in each.digits or each.unit not in ("", "%") for each in amounts.values()):
        return False
    bare = [each.digits for each in amounts.values() if "." not in each.digits and each.digits != "0"]
    keeps_zeros = any("." in each.digits and each.digits.endswith("0") for each in amounts.values())
    return not (keeps_zeros and bare and all(len(digits) <= 3 for digits in bare))


def _counts_in_percent(column: Column, line: int, options: list[Schema], field: Schema) -> bool:
    """Whether the field wants 15 for 15%. Otherwise it gets 0.15, which is what the spreadsheet's cell holds."""
    bounds: list[Any] = [each[key] for each in options for key in ("maximum", "exclusiveMaximum") if key in each]
    if bounds and max(bounds) <= 1:
        return False
    if 100 in bounds or re.search(r"percent|pct", column.name, re.IGNORECASE):
        return True
    if re.search(r"per ?cent|%|\b100\b", field.get("description", ""), re.IGNORECASE):
        fix = "Give the field an upper bound of 1 or of 100, as in Field(le=1), or write plain numbers."
        raise column.error(line, f"The field may want {column.cells[line]} as a fraction or in percent. {fix}")
    return False


def _hundredth(value: Decimal) -> Decimal:
    """Dividing would round to the precision of the caller's context."""
    sign, digits, exponent = value.as_tuple()
    return Decimal((sign, digits, int(exponent) - 2))
