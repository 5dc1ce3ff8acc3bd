"""Map the user's column names to the standard ones."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from itertools import islice

from trl_ext.core import AnyDataset, Json, Row, column_names, plain_name
from trl_ext.dialects import IMAGE_COLUMNS, Shape, is_message, matching
from trl_ext.errors import BadRow, DataError, from_data
from trl_ext.load.origin import origin_of
from trl_ext.load.templates import Templates

_NAMES_LISTED = 50
_SAMPLE_CHARACTERS = 60


class ColumnNames:
    """Applies the user's mapping, and finds the known names whatever their case and spaces."""

    keeps_unnamed = False

    def __init__(self, mapping: Mapping[str, str] | None, shapes: list[Shape], ignored: Collection[str] = ()) -> None:
        if not isinstance(mapping, Mapping | None):
            raise ValueError(f'The column mapping must be a dict such as {{"Query": "question"}}, not {mapping!r}.')
        self._formats, self.ignored = shapes, set(map(plain_name, ignored))
        self.mapping = {plain_name(str(old)): new for old, new in (mapping or {}).items()}
        self._seen: dict[str, str] = {}
        self.use(None)

    def use(self, templates: Templates | None) -> None:
        """Look for the columns that the templates name, or without any for those of the known formats."""
        self.templates, self.shapes = templates, templates.shapes() if templates else self._formats
        self._known = {name.lower(): name for shape in self.shapes for name in shape.columns}
        self.old_names = lru_cache(256)(self._find_old_names)

    def _find_old_names(self, columns: tuple[str, ...]) -> dict[str, str]:
        """Map each new name to its old one. A mapped column replaces one that had its new name already."""
        self._seen |= {plain_name(name): name for name in columns}
        columns = tuple(self._not_ignored(columns))
        mapped = {self.mapping[plain_name(name)]: name for name in columns if plain_name(name) in self.mapping}
        # "Response" beside another shape's columns is none of ours, and keeps its spelling.
        shapes = matching(self.shapes, [self._new_name(name) for name in columns]) or self.shapes
        ours = {name for shape in shapes for name in shape.columns}
        others = {
            new if (new := self._new_name(name)) in ours else name.strip(): name
            for name in columns
            if plain_name(name) not in self.mapping
        }
        if len(mapped) + len(others) < len(columns):
            names = from_data(listed(columns))
            raise BadRow(f"two of the columns {names} differ only in case or spaces, or are mapped to one name")
        return others | mapped

    def _not_ignored(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if plain_name(name) not in self.ignored]

    def _new_name(self, name: str) -> str:
        return self.mapping.get(plain_name(name)) or self._known.get(plain_name(name), name.strip())

    def of_dataset(self, dataset: AnyDataset) -> AnyDataset:
        if origin_of(dataset).prepared:
            self._seen |= {name: name for name in self.mapping}  # the mapping was for the rows that it came from
            return dataset
        columns = tuple(column_names(dataset))
        try:
            old_names = self.old_names(columns)
        except BadRow as problem:
            if self.mapping:
                raise DataError(f"Can't apply the column mapping: {problem}. Remove one of them.") from None
            return dataset
        old_names = self._without_rival_shapes(old_names)
        kept = set(old_names.values())
        if replaced := [name for name in columns if name not in kept]:
            dataset = dataset.remove_columns(replaced)
        changes = {old: new for new, old in old_names.items() if old != new}
        return dataset.rename_columns(changes) if changes else dataset

    def _without_rival_shapes(self, old_names: dict[str, str]) -> dict[str, str]:
        """Drop the columns of other shapes.

        A dataset's shape is recognised again later, without the mapping that decides it here.
        """
        shape = self.best_shape(list(old_names))
        if shape is None or set(self.mapping.values()).isdisjoint(shape.required):
            return old_names
        rivals = {name for other in matching(self.shapes, old_names) for name in other.required}
        return {new: old for new, old in old_names.items() if new in shape.required or new not in rivals}

    def best_shape(self, columns: Collection[str]) -> Shape | None:
        """Return the shape that `columns` fit best.

        Columns that the user mapped outrank those that merely have a known name.
        """
        mapped = set(self.mapping.values())
        return min(matching(self.shapes, columns), key=lambda shape: mapped.isdisjoint(shape.required), default=None)

    @property
    def options(self) -> Row:
        """Return the options of a command that say this."""
        mapping = {"dataset_columns": self.mapping} if self.mapping else {}
        return mapping | (self.templates.texts if self.templates else {})

    def required_in(self, names: Sequence[str]) -> list[str]:
        return self._of_best_shape(names, lambda shape: shape.required)

    def used_in(self, names: Sequence[str]) -> list[str]:
        return self._of_best_shape(names, lambda shape: shape.columns)

    def _of_best_shape(self, names: Sequence[str], wanted: Callable[[Shape], tuple[str, ...]]) -> list[str]:
        names = self._not_ignored(names)
        by_new_name = {
            self._new_name(name): name for name in sorted(names, key=lambda n: plain_name(n) in self.mapping)
        }
        shape = self.best_shape(by_new_name)
        return [by_new_name[name] for name in wanted(shape) if name in by_new_name] if shape else []

    def is_message(self, value: Json) -> bool:
        return is_message(value) and not self.required_in(list(value))

    def require_mapping_used(self) -> None:
        """Raise if the mapping names a column that the data lacks.

        With a misspelt name, another column could be trained in its place.
        """
        if absent := [name for name in self.mapping if name not in self._seen]:
            raise AbsentColumns(
                f"The column mapping names {absent}, and the data has only {listed(self._seen.values())}. Correct "
                "`dataset_columns` (`columns` in load_data).",
                len(absent) == len(self.mapping),
            )


def listed(names: Collection[str]) -> str:
    shown = str([name[:200] for name in islice(names, _NAMES_LISTED)])
    return f"{shown} and {len(names) - _NAMES_LISTED:,} more" if len(names) > _NAMES_LISTED else shown


def unknown_columns(row: Row) -> str:
    return f"unknown columns {listed(row)}. {how_to_name(row)}"


def how_to_name(row: Row) -> str:
    """List each column with a value, and say how the user tells us what they mean."""
    lines = ["A row has:"]
    for name, value in islice(row.items(), _NAMES_LISTED):
        text = str(value) if isinstance(value, list | dict) else repr(value)
        lines.append(f"  {name[:200]!r}: {text[:_SAMPLE_CHARACTERS]}{'…' if len(text) > _SAMPLE_CHARACTERS else ''}")
    lines.append('Say which make the prompt and the answer: --prompt "{COLUMN}\\n\\n{COLUMN}" --answer "{COLUMN}"')
    lines.append("In Python, load_data, plan and train take `prompt` and `answer`.")
    if any(isinstance(value, dict) for value in row.values()):
        lines.append("A field may be a path into a column: {answers.text.0} is the first text of the answers.")
    if not IMAGE_COLUMNS.isdisjoint(map(plain_name, row)):
        lines.append('Beside images, the prompt may be a fixed question, such as "Describe it."')
    return "\n".join(lines)


class AbsentColumns(DataError):
    """An option names columns that the data lacks. It `has_none` of them if it may just be in another format."""

    def __init__(self, message: str, has_none: bool = False) -> None:
        super().__init__(message)
        self.has_none = has_none
