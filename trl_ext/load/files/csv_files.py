"""Read CSV and TSV files. Every cell is text, so 007 and NA stay what they are."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Literal

from trl_ext.core import MAX_ROW_CHARACTERS, TOO_LARGE
from trl_ext.errors import BadRow, DataError
from trl_ext.load.files.records import KnownNames, Record
from trl_ext.load.files.tables import ROWS_SEARCHED_FOR_HEADER, Cells, Table, cut_off, is_header
from trl_ext.load.files.text_files import TextFile

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # for a single column, whose commas are text
_LONGEST_HEADER = 1 << 20
_QUOTED = re.compile(r'"(?:[^"]|"")*+"')
_STARTS_WITH_A_QUOTATION = re.compile(r'"[^"]+"[^"]')

# A separator within these belongs to prose or code: brackets, a number such as 1,000, a space or the line's end.
_PUNCTUATION = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}|\b\d{1,3}(?:,\d{3})+\b|[,;|] |^[^,;|]*[,;|]\s*$")


def read_csv(file: TextFile, known: KnownNames) -> Iterator[Record]:
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        head = [line[:_LONGEST_HEADER] for line in file.head(ROWS_SEARCHED_FOR_HEADER, keep_blank=True)]
        if any(line.strip() for line in head):
            start, separator = _find_header(file, head, known)
            if len(_cells(head[start:], separator)) == 1 and known.required_in(_cells(head[start:], separator)):
                separator = _NO_SEPARATOR
            too_many = f"if a {separator!r} in it is text, put that cell in quotes, else give all rows the same columns"
            table = Table(f"{file.path}:", known, file.tell, too_many)
            yield from table.records(iter(_Rows(file, head, start, separator)))
    finally:
        csv.field_size_limit(previous_limit)


def require_no_table(file: TextFile, known: KnownNames) -> None:
    """Raise if a .txt file starts with a table's header.

    Excel's exports with tabs end in .txt, as a document does. It fills a title's line with tabs too.
    """
    head = [line[:_LONGEST_HEADER] for line in file.head(ROWS_SEARCHED_FOR_HEADER, keep_blank=False)]
    for separator in _SEPARATORS:
        for line in head:
            required = known.required_in([cell.strip(' "\r\n') for cell in line.split(separator)])
            # Between the commas of a sentence, "text" is a word like any other.
            if len(required) > 1 or (required and separator == "\t" and (separator in line or line is head[0])):
                raise DataError(
                    f"{file.path} starts with the header {required}, so it may be a table, or one document. If it is "
                    "a table, change the .txt in its name to .tsv. If it is a document, put a line with a title at "
                    "its top."
                )
            if separator != "\t" or separator not in line:
                break


def _cells(lines: list[str], separator: str) -> Cells:
    return [cell.strip() for cell in next(csv.reader(lines, delimiter=separator, skipinitialspace=True), [])]


def _is_padded(line: str, separator: str) -> bool:
    """Return whether a space follows each separator, as it does a comma in a sentence."""
    return separator != "\t" and 0 < line.count(separator) == line.count(f"{separator} ")


def _find_header(file: TextFile, head: list[str], known: KnownNames) -> tuple[int, str]:
    usual = "\t" if ".tsv" in [suffix.lower() for suffix in file.path.suffixes] else ","
    separators = sorted(_SEPARATORS, key=lambda separator: separator != usual)
    for index, line in enumerate(head):
        separator = max(separators, key=lambda candidate: len(known.required_in(_cells(head[index:], candidate))))
        titles = [above for above in head[:index] if _is_padded(line, separator) or not _is_padded(above, separator)]
        if is_header(_cells(head[index:], separator), (_cells([above], separator) for above in titles), known):
            if separator != usual:
                file.tell(f"guessed the separator {separator!r} from the header.")
            if any(above.strip(_SEPARATORS + " \r\n") for above in head[:index]):
                file.tell(f"took line {index + 1} for the header, and skipped the text above it.")
            return index, separator
    # No known column: take the likeliest header, so that the error can list its names.
    lines = [index for index, line in enumerate(head) if line.strip()]
    index = next((index for index in lines if any(separator in head[index] for separator in separators)), lines[0])
    return index, max(separators, key=head[index].count)


def _quotes_are_text(lines: Iterable[str], separator: str, width: int) -> bool:
    """Return whether a cell starts with a quotation, like `"Hamlet" is by?`, and none is quoted as CSV."""
    found, size = False, 0
    for line in lines:
        if (size := size + len(line)) > MAX_ROW_CHARACTERS:
            break  # that much is evidence enough
        if '"' in line:
            cells = line.rstrip("\r\n").split(separator)
            quoted = [cell for cell in cells if _QUOTED.fullmatch(cell)]
            if len(cells) != width or any(separator != "\t" or '""' in cell[1:-1] for cell in quoted):
                return False
            quotations = [cell for cell in cells if _STARTS_WITH_A_QUOTATION.match(cell)]
            if separator != "\t" and any(cell.endswith('"') for cell in quotations):
                return False  # more likely a quoted cell whose own quotes aren't doubled
            found |= bool(quotations)
    return found


class _Rows:
    """The cells of each row from the header on, with its line."""

    def __init__(self, file: TextFile, head: list[str], start: int, separator: str) -> None:
        self.file, self.start, self.separator, header = file, start, separator, head[start]
        self.width = len(_cells(head[start:], separator))
        # A file saved with Windows line endings has them inside its cells as well.
        self.ending = "\r\n" if header.endswith("\r\n") else "\r" if header.endswith("\r") else "\n"
        self.is_padded = f"{separator} " in header and f" {separator}" not in header
        self._lines: list[str] = []  # of the row being read
        self._size = 0
        self._has_ended = False

    def _fed_lines(self) -> Iterator[str]:
        for line in islice(self.file.lines(), self.start, None):
            self._lines.append(line)
            self._size += len(line)
            if self._size > MAX_ROW_CHARACTERS and len(self._lines) > 1:
                raise csv.Error
            yield line
        self._has_ended = True

    def __iter__(self) -> Iterator[tuple[int, Cells | BadRow]]:
        file, separator = self.file, self.separator
        is_raw = _quotes_are_text(islice(file.lines(progress=False), self.start, None), separator, self.width)
        if is_raw:
            file.tell("a cell starts with a quotation, so all quotes were read as text.")
        quoting: Literal[0, 3] = csv.QUOTE_NONE if is_raw else csv.QUOTE_MINIMAL
        reader = csv.reader(
            self._fed_lines(), delimiter=separator, strict=True, skipinitialspace=self.is_padded, quoting=quoting
        )
        has_short_rows = has_cells_of_several_lines = False
        doubt: DataError | None = None
        while True:
            line, self._lines, self._size = self.start + 1 + reader.line_num, [], 0
            try:
                cells = next(reader)
            except StopIteration:
                break
            except csv.Error:
                # The rows that it swallowed can't be counted.
                if len(self._lines) > 1 or self._size > MAX_ROW_CHARACTERS:
                    raise DataError(f"{file.path}:{line}: {self._parse_failure()}. Fix the row.") from None
                yield line, BadRow(self._parse_failure())
                continue
            text = "".join(self._lines)
            if len(self._lines) > 1:
                cells = [cell.replace(self.ending, "\n") for cell in cells]
                is_one_row = len(cells) == self.width and any(map(self._has_line_break_at_an_end, cells))
                if not is_one_row and self._is_more_like_rows(text):
                    raise self._ambiguous_quote_error(line)
                if not is_one_row and self._may_be_rows(text):
                    doubt = doubt or self._ambiguous_quote_error(line)
                else:
                    has_cells_of_several_lines = True
            is_short = len(cells) < self.width and any(map(str.strip, cells))
            if is_short and not has_short_rows and not text.endswith(("\n", "\r")):
                yield line, BadRow(cut_off(len(cells), self.width))
            else:
                yield line, cells
            has_short_rows |= is_short
        # Where other cells plainly run over several lines, this one does too. But none has tabs that line up.
        if doubt and (separator == "\t" or not has_cells_of_several_lines):
            raise doubt

    def _has_line_break_at_an_end(self, cell: str) -> bool:
        """Return whether one of a cell's quotes would be a cell by itself, if its lines were rows.

        No stray quote is. Ditto marks are, but then both of the quotes would be.
        """
        stands_alone = (cell.startswith(("\n", self.separator)), cell.endswith(("\n", self.separator)))
        return cell != cell.strip("\n") and not all(stands_alone)

    def _is_more_like_rows(self, text: str) -> bool:
        """Return whether most lines inside a quote look like whole rows, ignoring separators that are punctuation."""
        lines = [line for line in self._lines if line.strip()]
        if text.count('"') != 2 or not all(self.separator in line for line in lines):
            return False
        counts = [(line if self.is_padded else _PUNCTUATION.sub("", line)).count(self.separator) for line in lines]
        return counts[0] > 0 and max(counts) < self.width and 2 * counts[1:].count(self.width - 1) > len(counts[1:])

    def _may_be_rows(self, text: str) -> bool:
        """Return whether the lines inside a quote could be separate rows.

        A stray quote that a later row closes gives valid CSV.
        """
        separators = [line.count(self.separator) for line in self._lines if line.strip()]
        is_prose = self.separator != "\t" and not self.is_padded and f"{self.separator} " in text
        look_like_rows = all(0 < count < self.width for count in separators) and separators.count(self.width - 1) > 1
        return look_like_rows and not is_prose and text.replace('""', "").count('"') == 2

    def _ambiguous_quote_error(self, first: int) -> DataError:
        return DataError(
            f"{self.file.path}:{first}: a quote opens here and closes on line {first + len(self._lines) - 1}, yet each "
            "of these lines looks like a row. If they are rows, put each cell that has a quote in quotes, and write "
            'its own as "". If they are one row, put all its cells in quotes (in pandas, quoting=csv.QUOTE_ALL).'
        )

    def _parse_failure(self) -> str:
        if self._size > MAX_ROW_CHARACTERS:
            return TOO_LARGE
        if self._has_ended:
            return "a quote opens here and never closes, so the row is cut off"
        return 'text follows a closing quote; put the whole cell in quotes and write each quote in it as ""'
