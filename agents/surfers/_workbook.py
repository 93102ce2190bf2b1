"""A workbook as Markdown: a table for each sheet, with the cells as the sheet shows them."""

import io
import re
from collections.abc import Iterator
from typing import Any
from zipfile import ZipFile

import openpyxl

from ._cells import ambiguous_date_format, cell_text

Position = tuple[int, int]  # a row and a column, from 1

_TO_BE_CALCULATED = re.compile(rb"""fullCalcOnLoad=["'](1|true)""")


def workbook_markdown(data: bytes) -> str:
    book = _load(data, results=False)
    formulas = {
        sheet.title: {at: cell.value for at, cell in _cells(sheet).items() if cell.data_type == "f"}
        for sheet in book.worksheets
    }
    if any(formulas.values()):
        book = _load(data, results=True)
        stale = _asks_for_calculation(data)
        for sheet in book.worksheets:
            _show_missing_results(sheet, formulas[sheet.title], stale)
    return "\n\n".join("\n".join(_lines(sheet)) for sheet in book.worksheets)


def _load(data: bytes, *, results: bool) -> Any:
    return openpyxl.load_workbook(io.BytesIO(data), data_only=results, keep_links=False)


def _cells(sheet: Any) -> dict[Position, Any]:
    # The public iterators make a cell for every position up to the last, which can be billions.
    cells: dict[Position, Any] = sheet._cells
    return cells


def _asks_for_calculation(data: bytes) -> bool:
    """Read from the file, since openpyxl says yes for a workbook that does not say."""
    with ZipFile(io.BytesIO(data)) as archive:
        parts = [name for name in archive.namelist() if name.endswith("workbook.xml")]
        return any(_TO_BE_CALCULATED.search(archive.read(name)) for name in parts)


def _show_missing_results(sheet: Any, formulas: dict[Position, Any], stale: bool) -> None:
    """A library that writes a formula leaves no result, or else a 0 and a request to calculate."""
    for position, formula in formulas.items():
        cell = sheet.cell(*position)
        missing = cell.value is None and cell.data_type == "n"
        if missing or (stale and cell.value == 0):
            text = formula if isinstance(formula, str) else getattr(formula, "text", "A formula")
            cell.value = f"{text} (not calculated)"


def _lines(sheet: Any) -> Iterator[str]:
    yield f"## {sheet.title}" + ("" if sheet.sheet_state == "visible" else " (hidden sheet)")
    cells = _cells(sheet)
    if formats := {ambiguous_date_format(cell) or "" for cell in cells.values()} - {""}:
        yield f"Dates are written as {' or '.join(sorted(formats))}.\n"
    texts = {at: text for at, cell in cells.items() if (text := cell_text(cell, sheet.parent.epoch))}
    rows = sorted({row for row, _ in texts})
    columns = sorted({column for _, column in texts})
    _mark_merged(sheet, texts)
    _mark_hidden(sheet, texts, rows, columns)
    for index, row in enumerate(rows):
        if index and row > rows[index - 1] + 1:
            yield _table_row([""] * len(columns))  # a gap may part two tables
        yield _table_row([texts.get((row, column), "") for column in columns])
        if index == 0:
            yield _table_row(["---"] * len(columns))


def _mark_merged(sheet: Any, texts: dict[Position, str]) -> None:
    """Left empty, a covered cell would seem to have no value. Repeated, a number would count twice."""
    for area in sheet.merged_cells.ranges:
        if (area.min_row, area.min_col) in texts:
            for row, column in area.cells:
                texts.setdefault((row, column), "(merged left)" if row == area.min_row else "(merged up)")


def _mark_hidden(sheet: Any, texts: dict[Position, str], rows: list[int], columns: list[int]) -> None:
    def mark(position: Position, note: str) -> None:
        texts[position] = f"{texts.get(position, '')} {note}".lstrip()

    for group in sheet.column_dimensions.values():
        for column in columns if group.hidden else ():
            if group.min <= column <= group.max:
                mark((rows[0], column), "(hidden column)")
    for row in rows:
        if row in sheet.row_dimensions and sheet.row_dimensions[row].hidden:
            mark((row, columns[0]), "(hidden row)")


def _table_row(texts: list[str]) -> str:
    escaped = ("<br>".join(text.replace("|", "\\|").splitlines()) for text in texts)
    return f"| {' | '.join(escaped)} |"
