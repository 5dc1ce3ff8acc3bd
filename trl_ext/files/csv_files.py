"""CSV and TSV files. Every cell is text, so 007 and NA stay what they are."""

import csv
from collections.abc import Callable, Iterator
from itertools import islice

from trl_ext.errors import BadRow, DataError
from trl_ext.files.text_files import Record, TextFile
from trl_ext.files.values import MAX_ROW_CHARACTERS, TOO_LARGE

_SEPARATORS = ",\t;|"
_LINES_SEARCHED_FOR_HEADER = 50


def read_csv(file: TextFile, columns_recognised: Callable[[list[str]], int]) -> Iterator[Record]:
    """`columns_recognised` counts the columns of a known shape in a header, or gives 0."""
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        head = list(islice(file.lines(progress=False), _LINES_SEARCHED_FOR_HEADER))
        if any(line.strip() for line in head):
            yield from _read_rows(file, head, *_find_header(file, head, columns_recognised))
    finally:
        csv.field_size_limit(previous_limit)


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))]


def _find_header(file: TextFile, head: list[str], columns_recognised: Callable[[list[str]], int]) -> tuple[int, str]:
    usual = "\t" if ".tsv" in [suffix.lower() for suffix in file.path.suffixes] else ","
    separators = sorted(_SEPARATORS, key=lambda separator: separator != usual)
    for index, line in enumerate(head):
        separator = max(separators, key=lambda candidate: columns_recognised(_cells(line, candidate)))
        # A lone "text" further down is more likely a cell's value than a header.
        widest_title = 1 if separator in line else 2
        is_first_table_line = all(sum(map(bool, _cells(above, separator))) <= widest_title for above in head[:index])
        if (known := columns_recognised(_cells(line, separator))) and (known > 1 or is_first_table_line):
            if separator != usual:
                file.guessed(f"{file.path}: guessed the separator {separator!r} from the header.")
            if any(above.strip(_SEPARATORS + " \r\n") for above in head[:index]):
                file.guessed(f"{file.path}: took line {index + 1} for the header, and skipped the text above it.")
            return index, separator
    # No known column: take the likeliest header, so that the error can list its names.
    lines = [index for index, line in enumerate(head) if line.strip()]
    index = next((index for index in lines if any(separator in head[index] for separator in separators)), lines[0])
    return index, max(separators, key=head[index].count)


def _read_rows(file: TextFile, head: list[str], header_index: int, separator: str) -> Iterator[Record]:
    header = _cells(head[header_index], separator)
    while header and not header[-1]:
        header.pop()
    names = [name.lower() for name in header if name]
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise DataError(f"{file.path}:{header_index + 1}: the header repeats {repeated}. Rename one of each.")
    # A file saved with Windows line endings has them inside its cells as well.
    ending = "\r\n" if head[header_index].endswith("\r\n") else "\r" if head[header_index].endswith("\r") else "\n"
    padded = f"{separator} " in head[header_index] and f" {separator}" not in head[header_index]
    lines = islice(file.lines(), header_index + 1, None)
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=padded)
    while True:
        line = header_index + 2 + reader.line_num
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            spans_lines = header_index + 1 + reader.line_num > line
            if spans_lines or "field limit" in str(error):  # the rows that it swallowed can't be counted
                raise DataError(f"{file.path}:{line}: {_describe(error)}. Fix the row.") from None
            yield line, BadRow(_describe(error))
            continue
        if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == header:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            cause = f"the row has {len(cells)} cells and the header has {len(header)}"
            yield line, BadRow(f"{cause}; put quotes around text that contains {separator!r}")
        elif len(cells) < len(header):
            yield line, BadRow(f"the row is cut off: it has {len(cells)} of the header's {len(header)} cells")
        elif sum(map(len, cells)) > MAX_ROW_CHARACTERS:
            yield line, BadRow(TOO_LARGE)
        else:
            yield (
                line,
                {name: cell.replace(ending, "\n") or None for name, cell in zip(header, cells, strict=False) if name},
            )


def _describe(error: csv.Error) -> str:
    if "field limit" in str(error):
        return TOO_LARGE
    if "end of data" in str(error):
        return "a quote opens here and never closes, so the row is cut off"
    return 'text follows a closing quote; put the whole cell in quotes and write each quote in it as ""'
