"""Read the cells of a sheet as the text that they show."""

import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, time, timedelta
from typing import TYPE_CHECKING, NamedTuple
from xml.etree.ElementTree import iterparse

from trl_ext.errors import from_data
from trl_ext.load.files.number_formats import as_shown, time_as_shown

if TYPE_CHECKING:
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

_NEVER_CALCULATED = (
    "contains a formula that was never calculated, so it could mean its result or its own text; open and save the "
    "workbook in a spreadsheet program, or store the cell as text"
)
# The formats in which ISO's hours and minutes would say something else than the cell: 6:30 PM, or 01:30 of a lap.
_NO_24_HOUR_CLOCK = re.compile(r"am/pm|a/p|^[^h]*s", re.IGNORECASE)


class Cell(NamedTuple):
    text: str
    fault: str = ""  # why it can't be trained on


def stored_rows(sheet: "ReadOnlyWorksheet") -> Iterator[list[Cell]]:
    sheet.reset_dimensions()  # some programs state a size that leaves cells out
    return (list(map(_cell, row)) for row in sheet.iter_rows())


def shown_rows(sheet: "ReadOnlyWorksheet", *, awaits_calculation: bool) -> Iterator[list[Cell]]:
    """Yield the rows, with a merged cell repeated in each of its rows and a fault in each formula without a result."""
    merges, uncalculated = _merges_and_formulas(sheet, awaits_calculation)
    merged: dict[int, tuple[int, Cell]] = {}  # by column, with its last row
    for number, row in enumerate(stored_rows(sheet), start=1):
        cells = dict(enumerate(row)) | dict.fromkeys(uncalculated.get(number, ()), Cell("=", _NEVER_CALCULATED))
        merged = {column: merge for column, merge in merged.items() if merge[0] >= number}
        # A row with nothing of its own only makes the one above it taller.
        is_a_row = any(cell.text.strip() for column, cell in cells.items() if column not in merged)
        cells |= {column: cell for column, (_, cell) in merged.items()}
        merged |= {column: (last, cells.get(column, Cell(""))) for column, last in merges.get(number, ())}
        yield [cells.get(column, Cell("")) for column in range(max(cells) + 1)] if is_a_row else []


def _merges_and_formulas(
    sheet: "ReadOnlyWorksheet", awaits_calculation: bool
) -> tuple[dict[int, list[tuple[int, int]]], dict[int, list[int]]]:
    """Return, by row, the column and last row of each merge that starts there, and the columns without a result.

    openpyxl tells neither unless it holds the whole sheet in memory.
    """
    from openpyxl.utils.cell import coordinate_to_tuple

    merges, uncalculated, row = defaultdict(list), defaultdict(list), 0
    with sheet._get_source() as xml:
        for _, element in iterparse(xml):
            if element.tag.endswith("}mergeCell"):
                corners = list(map(coordinate_to_tuple, element.attrib["ref"].split(":")))
                merges[corners[0][0]].append((corners[0][1] - 1, corners[-1][0]))
            elif element.tag.endswith("}row"):
                row = int(element.get("r", row + 1))
                for at, cell in enumerate(element):
                    if cell.find("{*}f") is None:
                        continue
                    result = cell.findtext("{*}v")
                    # XlsxWriter stores 0 for each result, and asks for the workbook to be calculated on opening.
                    if (not result and cell.get("t") != "str") or (awaits_calculation and result == "0"):
                        uncalculated[row].append(coordinate_to_tuple(name)[1] - 1 if (name := cell.get("r")) else at)
                element.clear()
    return merges, uncalculated


def _cell(cell: "ReadOnlyCell") -> Cell:
    value = cell.value
    if value is None or isinstance(value, str):
        text = (value or "").replace("_x000D_\n", "\n").replace("\r\n", "\n")
        return Cell(text, "contains the error of a formula, and no text" if cell.data_type == "e" else "")
    if isinstance(value, bool):
        return Cell(str(value).upper())
    if isinstance(value, datetime):
        return Cell(str(value.date() if value.time() == time() else value))
    if isinstance(value, time) and _NO_24_HOUR_CLOCK.search(cell.number_format):
        value = datetime.combine(datetime.min, value) - datetime.min
    if isinstance(value, timedelta):
        return Cell(time_as_shown(value, cell.number_format))
    if isinstance(value, time):
        return Cell(value.isoformat("auto" if value.second or "s" in cell.number_format else "minutes"))
    if not isinstance(value, int | float):
        return Cell(str(value))
    if (shown := as_shown(value, cell.number_format or "General")) is None:
        named = from_data(repr(cell.number_format))
        return Cell(str(value), f"contains a number in the format {named}, which can't be shown; store it as text")
    return Cell(shown)
