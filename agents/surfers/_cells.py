"""The text that a spreadsheet shows for a cell's value. xlfmt applies the number formats."""

import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from typing import Any

from openpyxl.utils.datetime import CALENDAR_MAC_1904, from_excel, to_excel
from xlfmt import format_value

# Built-in formats, by number. These are dates and times whose form depends on the reader's country.
_LOCAL_DATES = {14, 22, *range(27, 37), *range(50, 59), *range(71, 82)}
# openpyxl has these two without their semicolons and colon.
_CORRECTED = {44: '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)', 47: "mm:ss.0"}

_LITERAL = r'"[^"]*"|\[[^\]]*\]|[\\_*].'
_SYSTEM_DATE = re.compile(r"\[\$-(F[48]00|x-sys)", re.IGNORECASE)
_DATES = (date, time, timedelta)


def cell_text(cell: Any, epoch: datetime) -> str:
    """A number whose format cannot be applied is written in full, and such a date as in ISO 8601."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if value is None or isinstance(value, str):
        return value or ""
    code = _format_of(cell)
    if code is None:
        if _format_number(cell) in _LOCAL_DATES and not isinstance(value, _DATES):
            value = from_excel(value, epoch)
        return _plain(value)
    number = to_excel(value, epoch) if isinstance(value, _DATES) else value
    if abs(number) >= 1e11:  # as part of a format, General would shorten it to fit a column
        code = re.sub("general", "0", code, flags=re.IGNORECASE)
    try:
        return str(format_value(number, code, date1904=epoch == CALENDAR_MAC_1904)).strip()
    except (ArithmeticError, ValueError):
        return _plain(value)


def ambiguous_date_format(cell: Any) -> str | None:
    """The cell's format, if its text does not tell the day, the month and the year apart."""
    if not isinstance(cell.value, date) or _format_of(cell) is None:
        return None
    symbols = _symbols(cell.number_format)
    if "d" not in symbols or "mmm" in symbols or symbols.startswith("yyyy"):
        return None
    return re.sub(r'\[[^\]]*\]|;.*|[\\"]', "", cell.number_format)


def _format_number(cell: Any) -> int:
    # `number_format` says General for each built-in format that openpyxl does not know.
    return int(cell._style.numFmtId) if cell.has_style else 0


def _format_of(cell: Any) -> str | None:
    number = _format_number(cell)
    if number in _LOCAL_DATES:
        return None
    code = _CORRECTED.get(number, cell.number_format)
    if code.lower() in ("", "general", "@"):
        return None
    return _date_format(code) if isinstance(cell.value, _DATES) else str(code)


@cache
def _date_format(code: str) -> str | None:
    other_calendar = set("beg") & set(_symbols(code))
    if other_calendar or _SYSTEM_DATE.search(code):
        return None
    # xlfmt drops a bare dot, as in dd.mm.yyyy.
    return re.sub(rf"({_LITERAL})|\.(?!0)", lambda match: match[1] or "\\.", code)


@cache
def _symbols(code: str) -> str:
    return re.sub(_LITERAL, "", code).partition(";")[0].lower()


def _plain(value: Any) -> str:
    if isinstance(value, datetime):
        return str(value.date() if value.time() == time() else value)
    if not isinstance(value, float):
        return str(value)
    # A sheet shows 15 digits of a fraction, which hides the error of binary arithmetic.
    digits = repr(value) if value.is_integer() else f"{value:.15g}"
    if value and not 1e-10 < abs(value) < 1e21:
        return digits.upper()
    return f"{Decimal(digits).normalize():f}"
