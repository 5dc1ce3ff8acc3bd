"""Excel workbooks: which sheets hold rows, and those rows."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile, ZipFile

from trl_ext.errors import BadRow, DataError
from trl_ext.load.files.records import KnownNames, Record, Tell
from trl_ext.load.files.sheet_cells import Cell, shown_rows, stored_rows
from trl_ext.load.files.split_names import NamedSplit, splits_by_name, standard_split, with_doubts
from trl_ext.load.files.tables import ROWS_SEARCHED_FOR_HEADER, Cells, Table, is_header

if TYPE_CHECKING:
    from openpyxl import Workbook
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

MAX_WORKBOOK_BYTES = 256 << 20  # its strings are read whole


@contextmanager
def _opened(path: Path) -> Iterator["Workbook"]:
    import openpyxl  # here, as every other format would pay for it

    try:
        with ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist() if ".xml" in part.filename) > MAX_WORKBOOK_BYTES:
                raise DataError(f"{path} inflates to more than {MAX_WORKBOOK_BYTES >> 20} MiB. Save it as CSV.")
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles and other things that aren't read
            yield openpyxl.load_workbook(file, read_only=True, data_only=True)
    except (BadZipFile, KeyError, SyntaxError) as error:
        raise DataError(
            f"{path} can't be read as a workbook: {error}. Save it again as .xlsx, without a password."
        ) from error


def _tables(workbook: "Workbook", known: KnownNames) -> dict[str, int]:
    """The visible sheets that have rows under a header of ours, each with the number of rows above that."""
    tables = {}
    for sheet in workbook.worksheets:
        head = [[cell.text.strip() for cell in row] for row in islice(stored_rows(sheet), ROWS_SEARCHED_FOR_HEADER)]
        found = next((at for at, cells in enumerate(head) if is_header(cells, head[:at], known)), None)
        # A row of formulas without results is stored as cells that look empty.
        if found is not None and sheet.sheet_state == "visible" and _has_rows(sheet, found + 1):
            tables[sheet.title] = found
    return tables


def _has_rows(sheet: "ReadOnlyWorksheet", start: int) -> bool:
    if _first_filled(sheet, start) is not None:
        return True
    return any(islice(shown_rows(sheet, awaits_calculation=False), start, None))


def _first_filled(sheet: "ReadOnlyWorksheet", start: int = 0) -> int | None:
    rows = islice(enumerate(stored_rows(sheet)), start, None)
    return next((at for at, row in rows if any(cell.text.strip() for cell in row)), None)


def sheet_splits(path: Path, known: KnownNames) -> dict[str, NamedSplit]:
    """Beside a sheet named Train, another one is more likely what the splits were made from than more of them."""
    with _opened(path) as workbook:
        sheets = list(_tables(workbook, known))
    has_train = "train" in map(standard_split, sheets)
    splits = {
        sheet: NamedSplit(standard_split(sheet)) if has_train and named.split == "train" else named
        for sheet, named in zip(sheets, splits_by_name(sheets), strict=True)
    }
    return with_doubts(splits)


def read_workbook(
    path: Path, known: KnownNames, sheets: list[str], tell: Tell
) -> Iterator[tuple[str, Iterator[Record]]]:
    """The place and the records of each of `sheets`. Without any, the first is read, so that the error lists it."""
    with _opened(path) as workbook:
        filled = {sheet.title: first for sheet in workbook.worksheets if (first := _first_filled(sheet)) is not None}
        tables = _tables(workbook, known) or dict(islice(filled.items(), 1))
        if not tables:
            raise DataError(f"{path} is empty: it has no row of data.")
        if others := [name for name in filled if name not in tables]:
            tell(f"the sheets {others} are not read, as they are hidden or have no rows under a known header.")
        awaits_calculation = _awaits_calculation(path)
        for name in sheets or tables:
            if (above := tables[name]) > filled[name]:
                tell(f"took row {above + 1} of the sheet {name!r} for the header, and skipped the text above it.")
            place = f"{path} sheet {name!r} row "
            rows = shown_rows(workbook[name], awaits_calculation=awaits_calculation)
            yield place, _records(rows, above, Table(place, known, tell, "name that column, or clear the cell"))


def _awaits_calculation(path: Path) -> bool:
    """openpyxl gives True for this flag where the file doesn't set it."""
    with ZipFile(path) as archive:
        books = [archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml")]
    return any(re.search(rb'fullCalcOnLoad="(1|true)"', book) for book in books)


def _records(sheet: Iterator[list[Cell]], above: int, table: Table) -> Iterator[Record]:
    def rows() -> Iterator[tuple[int, Cells | BadRow]]:
        for number, row in islice(enumerate(sheet, start=1), above, None):
            cells = [cell.text for cell in row]
            if number == above + 1:
                yield number, cells
                continue
            faults = {name: cell.fault for name, cell in zip(table.names, row, strict=False) if cell.fault}
            if faults and (used := [name for name in table.known.used_in(table.names) if name in faults]):
                yield number, BadRow(f"{used[0]!r} {faults[used[0]]}")
                continue
            cells = ["" if cell.fault and cell.text == "=" else cell.text for cell in row]
            while cells and not cells[-1].strip() and len(cells) > len(table.names):
                cells.pop()
            yield number, cells + [""] * (len(table.names) - len(cells))

    try:
        yield from table.records(rows())
    except (BadZipFile, SyntaxError) as error:
        raise DataError(f"{table.place.removesuffix(' row ')} is damaged: {error}. Copy it again.") from error
