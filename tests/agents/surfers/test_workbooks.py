"""What a file surfer shows of a spreadsheet."""

from datetime import date, datetime, time, timedelta
from zipfile import ZipFile

import openpyxl
import pytest
from openpyxl.utils.datetime import CALENDAR_MAC_1904

from greenroom.agents.surfers import FileSurfer
from support.surfing import Driver

DAY = date(2024, 2, 1)
CELLS = [
    ("01067", "General", "01067"),
    ("NA", "General", "NA"),
    ("None", "0.00", "None"),
    ("12345678901234567890", "@", "12345678901234567890"),
    ("a|b\nc", "General", "a\\|b<br>c"),
    ("#DIV/0!", "General", "#DIV/0!"),
    (True, "General", "TRUE"),
    (4, "General", "4"),
    (0.1 + 0.2, "General", "0.3"),
    (4111111111111111, "General", "4111111111111111"),
    (1234567890123, "@", "1234567890123"),
    (1234567890123, 'General" m"', "1234567890123 m"),
    (1e300, "0.00", "1E+300"),
    (1067, "00000", "01067"),
    (0.125, "0.0%", "12.5%"),
    (2.675, "0.00", "2.68"),
    (-1234.5, "#,##0.00;[Red](#,##0.00)", "(1,234.50)"),
    (1234.5, "#,##0.00 [$€-407]", "1,234.50 €"),
    (1234.5, 44, "$1,234.50"),
    (DAY, 14, "2024-02-01"),
    (45323, 31, "2024-02-01"),
    (DAY, "dd.mm.yyyy", "01.02.2024"),
    (DAY, "d mmm yyyy", "1 Feb 2024"),
    (DAY, '[$-411]ggge"年"m"月"d"日"', "2024-02-01"),
    (datetime(2024, 2, 1, 10, 20), "yyyy-mm-dd hh:mm:ss", "2024-02-01 10:20:00"),
    (time(0, 12, 30), 47, "12:30.0"),
    (time(13, 5), "h:mm AM/PM", "1:05 PM"),
    (timedelta(hours=37, minutes=30), "[h]:mm", "37:30"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def book():
    return openpyxl.Workbook()


@pytest.fixture
def shown(book, tmp_path):
    async def lines(*replacements):
        """`replacements` change the saved XML, to what openpyxl does not write."""
        book.save(tmp_path / "saved.xlsx")
        with ZipFile(tmp_path / "saved.xlsx") as saved, ZipFile(tmp_path / "a.xlsx", "w") as changed:
            for name in saved.namelist():
                part = saved.read(name).decode().replace("<v/>", "<v></v>").replace("<v />", "<v></v>")
                for old, new in replacements:
                    part = part.replace(old, new)
                changed.writestr(name, part)
        return (await Driver(FileSurfer, base_path=tmp_path)("open_path", path="a.xlsx")).splitlines()[2:]

    return lines


async def test_cells_read_as_the_sheet_shows_them(book, shown):
    book.active.append(["value"])
    for row, (value, code, _) in enumerate(CELLS, 2):
        cell = book.active.cell(row, 1, value)
        cell.number_format = code if isinstance(code, str) else "0"
        if isinstance(code, int):
            cell._style.numFmtId = code
    lines = await shown()
    assert lines[:5] == ["## Sheet", "Dates are written as dd.mm.yyyy.", "", "| value |", "| --- |"]
    assert lines[5:] == [f"| {text} |" for _, _, text in CELLS]


async def test_dates_may_count_from_1904(book, shown):
    book.epoch = CALENDAR_MAC_1904
    book.active.append([DAY])
    assert (await shown())[1] == "| 2024-02-01 |"


async def test_the_layout_is_kept_and_what_is_merged_or_hidden_says_so(book, shown):
    sheet = book.active
    for row in (["Sales"], [], [], ["zone", "n", "n"], ["EU", 1, None], [None, 2, 3], ["old", 4, 5]):
        sheet.append(row)
    sheet.merge_cells("A1:B1")
    sheet.merge_cells("A5:A6")
    sheet.row_dimensions[7].hidden = sheet.column_dimensions["C"].hidden = True
    sheet["XFD1048576"].number_format = "0"  # a stray style costs nothing
    book.create_sheet("Notes").sheet_state = "hidden"
    assert await shown() == [
        "## Sheet",
        "| Sales | (merged left) | (hidden column) |",
        "| --- | --- | --- |",
        "|  |  |  |",
        "| zone | n | n |",
        "| EU | 1 |  |",
        "| (merged up) | 2 | 3 |",
        "| old (hidden row) | 4 | 5 |",
        "",
        "## Notes (hidden sheet)",
    ]


async def test_a_formula_shows_its_result_or_says_that_it_has_none(book, shown):
    book.active.append(["=1+1", "=2-2", "=3*3", '=""'])
    results = [
        ("1+1</f><v>", "1+1</f><v>2"),
        ("2-2</f><v>", "2-2</f><v>0"),
        ('<c r="D1"', '<c t="str" r="D1"'),
    ]
    assert (await shown(*results))[1] == "| 2 | =2-2 (not calculated) | =3*3 (not calculated) |"
    assert (await shown(*results, ('fullCalcOnLoad="1"', "")))[1] == "| 2 | 0 | =3*3 (not calculated) |"
