"""Read rows of text cells under a header, from a CSV file or a sheet."""

import re
from collections.abc import Iterable, Iterator, Sequence

from trl_ext.core import storable
from trl_ext.errors import BadRow, DataError
from trl_ext.load.files.records import KnownNames, Record, Tell, distinct_names

ROWS_SEARCHED_FOR_HEADER = 50
_NAME = re.compile(r"[^\W\d][\w .:/#()-]{0,40}")
Cells = list[str]


class TableRow(dict[str, str | None]):
    """A row from a table, whose cells are all text."""


def is_header(cells: Cells, above: Iterable[Cells], known: KnownNames) -> bool:
    """Return whether `cells` are the header.

    A lone "text" is more likely a cell's value than a header, unless there are only titles above it.
    """
    if len(required := known.required_in(cells)) != 1:
        return bool(required)
    width = sum(map(bool, cells))
    return all(sum(map(bool, row)) <= (width - 1 or 2) for row in above)


class Table:
    """Turns rows of cells into records. `too_many` says what it can mean that a row has more cells than the header."""

    def __init__(self, place: str, known: KnownNames, tell: Tell, too_many: str) -> None:
        self.place, self.known, self.tell, self.too_many = place, known, tell, too_many
        # Of the rows under the latest header: the fewest cells, and the first row that may have one too many.
        self._narrowest: int | None = None
        self._suspect: tuple[int, Cells] | None = None

    def records(self, rows: Iterator[tuple[int, Cells | BadRow]]) -> Iterator[Record]:
        """Yield a record for each row after the first, which is the header."""
        line, header = next(rows)
        if isinstance(header, BadRow):
            raise DataError(f"{self.place}{line}: in the header, {header}.")
        self._adopt(header, line)
        short: list[int] = []
        has_told_of_unnamed = False
        for line, cells in rows:
            if isinstance(cells, BadRow):
                yield line, cells, 0
            elif not any(map(str.strip, cells)) or self._is_another_header(cells, line):
                continue
            elif any(map(str.strip, cells[len(self.names) :])) or self._is_shifted(cells, self._narrowest):
                yield line, BadRow(self._too_many_cells(cells)), 0
            elif len(cells) < self._fewest_cells:
                yield line, BadRow(cut_off(len(cells), len(self.names))), 0
            else:
                self._compare_with_earlier_rows(cells, line)
                if len(cells) < len(self.names):
                    short.append(line)
                    cells += [""] * (len(self.names) - len(cells))
                if not has_told_of_unnamed and any(re.search(r"[^\W\d]", cells[at]) for at in self._unnamed):
                    self.tell(f"line {line} has text in a column without a name, which is not read.")
                    has_told_of_unnamed = True
                row = TableRow((name, cell or None) for name, cell in zip(self.names, cells, strict=False) if name)
                yield line, storable(row), sum(map(len, cells))
        if short:
            self.tell(f"took the missing last cells of {len(short):,} rows for empty, first on line {short[0]}.")

    def _is_shifted(self, cells: Cells, others: int | None) -> bool:
        """Return whether a stray separator may have pushed text into an optional column.

        Other rows have `others` cells.

        question,answer,note
        Open?,Well, yes,         one more cell than the header, though an empty one
        """
        is_over_the_header, is_over_others = len(cells) > self._width, others is not None and len(cells) > others
        if not (is_over_the_header or is_over_others) or not any(map(str.strip, cells[self._fewest_cells :])):
            return False
        goes_on_a_sentence = any(cell.startswith(" ") and cell.strip() for cell in cells[1:])
        return goes_on_a_sentence or (is_over_the_header and is_over_others)

    def _compare_with_earlier_rows(self, cells: Cells, line: int) -> None:
        """Raise if this row shows that the first ones had a cell too many, as only a later row can."""
        if self._narrowest is None or len(cells) < self._narrowest:
            if self._suspect and self._is_shifted(self._suspect[1], len(cells)):
                at, suspect = self._suspect
                raise DataError(f"{self.place}{at}: {self._too_many_cells(suspect)}. Fix the row.")
            self._narrowest = len(cells)
        if not self._suspect and self._is_shifted(cells, 0):
            self._suspect = line, cells.copy()

    def _too_many_cells(self, cells: Cells) -> str:
        others = f"the header has {len(self.names)}" if len(cells) > len(self.names) else "other rows have fewer"
        return f"the row has {len(cells)} cells and {others}; {self.too_many}"

    def _adopt(self, cells: Cells, line: int) -> None:
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        if isinstance(problem := storable({"header": "".join(names)}), BadRow):
            raise DataError(f"{self.place}{line}: in the header, {problem}.")
        self._written, self._plain, self._width = names, _plain(names), len(cells)
        if self.known.keeps_unnamed:
            names = [name or f"Unnamed: {at}" for at, name in enumerate(names)]
        self.names = distinct_names(names, self.known, f"{self.place}{line}")
        required = self.known.required_in(self.names)
        self._required = set(_plain(required))
        self._longest_header = 2 * sum(map(len, names)) + 100
        self._fewest_cells = max(map(self.names.index, required), default=len(names) - 1) + 1
        self._narrowest = self._suspect = None
        self._unnamed = [at for at, name in enumerate(names) if not name]

    def _is_another_header(self, cells: Cells, line: int) -> bool:
        """Return whether `cells` are a new header, as in exports that were joined, and switch to it if so."""
        if sum(map(len, cells)) > self._longest_header:
            return False
        if [cell.strip() for cell in cells if cell.strip()] == [name for name in self._written if name]:
            self._adopt(cells, line)  # an unnamed column may have come or gone
            return True
        if sorted(plain := _plain(cells)) != sorted(self._plain):
            are_names = all(map(_NAME.fullmatch, set(plain).difference(self._plain)))
            required = self.known.required_in(cells) if are_names else []
            if not self._required.issubset(plain) or len(set(plain) & set(self._plain)) < 2:
                if len(required) > 1 or (required and self._moves_the_text(cells, required)):
                    raise DataError(
                        f"{self.place}{line}: this may be a row, or the header of the rows below it. If it is a "
                        "header, split the file there. If it is a row, save the data as JSON Lines."
                    )
                return False
        if plain != self._plain or len(plain) == 1:
            self.tell(f"took line {line} for another header, and read the rows below it by its columns.")
        # In the first header's spelling, so that both name one column.
        spelling = dict(zip(self._plain, filter(None, self._written), strict=True))
        self._adopt([spelling.get(cell.strip().lower(), cell) for cell in cells], line)
        return True

    def _moves_the_text(self, cells: Cells, required: list[str]) -> bool:
        """Return whether `cells` are a header that has the text in another column.

        A lone "text" in another column is mostly a value, as of a column `type`, unless only words are beside it.
        """
        is_moved = set(_plain(required)) == self._required and cells.index(required[0]) != self._fewest_cells - 1
        return is_moved and not any(" " in cell.strip() for cell in cells)


def cut_off(cells: int, columns: int) -> str:
    return f"the row is cut off: it has {cells} of the header's {columns} cells"


def _plain(cells: Sequence[str]) -> list[str]:
    return [name for cell in cells if (name := cell.strip().lower())]
