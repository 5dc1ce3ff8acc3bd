"""The user's column names to ours."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from trl_ext.errors import BadRow, DataError, from_data
from trl_ext.files import origin_of
from trl_ext.rows.shapes import EXPECTED_COLUMNS, Shape, matching
from trl_ext.support import AnyDataset, Row, column_names


class ColumnNames:
    """Applies the user's mapping, and finds the known names whatever their case and spaces."""

    def __init__(self, mapping: Mapping[str, str] | None, shapes: list[Shape]) -> None:
        if not isinstance(mapping, Mapping | None):
            raise ValueError(f'The column mapping must be a dict such as {{"Query": "question"}}, not {mapping!r}.')
        self.shapes = shapes
        self.mapping = {_plain(str(old)): new for old, new in (mapping or {}).items()}
        self._known = {name.lower(): name for shape in shapes for name in shape.required + shape.optional}
        self._seen: dict[str, str] = {}
        self._old_names = lru_cache(256)(self._find_old_names)

    def _find_old_names(self, columns: tuple[str, ...]) -> dict[str, str]:
        """Each new name's old one. A mapped column replaces one that had its new name already."""
        self._seen |= {_plain(name): name for name in columns}
        mapped = {self.mapping[_plain(name)]: name for name in columns if _plain(name) in self.mapping}
        others = {self._new_name(name): name for name in columns if _plain(name) not in self.mapping}
        if len(mapped) + len(others) < len(columns):
            names = from_data(str(list(columns)))
            raise BadRow(f"two of the columns {names} differ only in case or spaces, or are mapped to one name")
        return others | mapped

    def _new_name(self, name: str) -> str:
        return self.mapping.get(_plain(name)) or self._known.get(_plain(name), name.strip())

    def of_row(self, row: Row) -> Row:
        return {new: row[old] for new, old in self._old_names(tuple(row)).items()}

    def of_dataset(self, dataset: AnyDataset) -> AnyDataset:
        if origin_of(dataset).prepared:
            self._seen |= {name: name for name in self.mapping}  # the mapping was for the rows that it came from
            return dataset
        columns = tuple(column_names(dataset))
        try:
            old_names = self._old_names(columns)
        except BadRow as problem:
            if self.mapping:
                raise DataError(f"Can't apply the column mapping: {problem}. Remove one of them.") from None
            return dataset
        old_names = self._without_rival_shapes(old_names)
        if replaced := [name for name in columns if name not in old_names.values()]:
            dataset = dataset.remove_columns(replaced)
        changes = {old: new for new, old in old_names.items() if old != new}
        return dataset.rename_columns(changes) if changes else dataset

    def _without_rival_shapes(self, old_names: dict[str, str]) -> dict[str, str]:
        """A dataset's shape is recognised again later, without the mapping that decides it here."""
        shape = self.best_shape(list(old_names))
        if shape is None or set(self.mapping.values()).isdisjoint(shape.required):
            return old_names
        rivals = {name for other in matching(self.shapes, old_names) for name in other.required}
        return {new: old for new, old in old_names.items() if new in shape.required or new not in rivals}

    def best_shape(self, columns: Sequence[str]) -> Shape | None:
        """Columns that the user mapped outrank those that merely have a known name."""
        mapped = set(self.mapping.values())
        return min(matching(self.shapes, columns), key=lambda shape: mapped.isdisjoint(shape.required), default=None)

    def count_recognised(self, header: Sequence[str]) -> int:
        shape = self.best_shape([self._new_name(name) for name in header])
        return len(shape.required) if shape else 0

    def require_mapping_used(self) -> None:
        """With a misspelt name, another column could be trained in its place."""
        if absent := [name for name in self.mapping if name not in self._seen]:
            raise DataError(
                f"The column mapping names {absent}, and the data has only {list(self._seen.values())}. Correct "
                "`dataset_columns` (`columns` in load_data)."
            )


def unknown_columns(row: Row) -> str:
    return (
        f"unknown columns {list(row)}. Expected {EXPECTED_COLUMNS}. Map yours with `dataset_columns` (`columns` in "
        f'load_data), as in {{"{next(iter(row), "Query")}": "question", ...}}.'
    )


def _plain(name: str) -> str:
    return name.strip().lower()
