"""The stage that reads each row of a dataset into a `Chat` or a `Text`."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from trl_ext.core import SOURCE_NAME, Json, RawRows, Row, Settings, plain_name, python_rows
from trl_ext.dialects.canonical import SYSTEM_ROLES, Chat, Text
from trl_ext.dialects.columns.flags import is_blank
from trl_ext.dialects.columns.images import IMAGE_COLUMNS, take_images, with_images, without_images
from trl_ext.dialects.columns.marks import MARK_COLUMNS, ROW_WEIGHTS, cause_to_leave_out, is_mark
from trl_ext.dialects.columns.optional import (
    CONTENT_COLUMNS,
    OPTIONAL_COLUMNS,
    text_with_optional_columns,
    with_optional_columns,
)
from trl_ext.dialects.columns.readings import IGNORED, reading_of
from trl_ext.dialects.columns.unused import unused_columns
from trl_ext.dialects.converters import as_exchange
from trl_ext.dialects.messages.message_keys import read_message_keys
from trl_ext.dialects.messages.tools import nested_tool
from trl_ext.dialects.preferences import read_pair, with_chosen
from trl_ext.dialects.shapes import Shape, as_loaded, convert, known_shapes, matching, parse, shape_of
from trl_ext.errors import BadRow, DataError


class ReadRows(NamedTuple):
    """A batch after reading. No later stage reads its content again."""

    raw: RawRows
    rows: list[Chat | Text | BadRow]


class ColumnScope(NamedTuple):
    """What only the whole dataset tells about its columns."""

    unread: frozenset[str] = frozenset()  # optional columns and marks that are only data here
    is_converted: bool = False  # by loading
    finished_shape: str | None = None  # the one of TRL's that the user's own dataset has
    is_like_a_file: bool = False  # where a public format goes before a `text` column


class RowReader:
    """Reads the rows of one dataset, whose columns are known before its first row."""

    shapes: list[Shape]  # those that fit, each with all the optional columns that a row of it may bring
    columns: set[str]  # those that are read
    readings: dict[str, str]  # for the report: how each column was read in the rows so far

    def __init__(self, columns: Collection[str], settings: Settings, scope: ColumnScope | None = None) -> None:
        scope, self._as_chat = scope or ColumnScope(), settings.prompt_as_chat
        self._system_prompt = settings.system_prompt
        self._ignored = set(map(plain_name, settings.ignore_columns or ()))
        self._named = {settings.weight_column, settings.source_column, SOURCE_NAME}  # used by later stages
        self.readings = {name: IGNORED for name in columns if self.ignores(name)}
        for name, reading in ((settings.weight_column, "the row's weight"), (settings.source_column, "the source")):
            self.readings |= {name: reading} if name else {}
        columns = [name for name in columns if not self.ignores(name)]

        is_text_named = bool(settings.response_template) or settings.dataset_text_field != "text"
        prefer_text = settings.prefers_text and (is_text_named or not scope.is_like_a_file)
        known, present = known_shapes(settings.dataset_text_field, prefer_text=prefer_text), set(columns)
        # A name in other case counts where no column has the name itself. Ids are read by their exact names.
        ours = {name.lower(): name for shape in known[1:] for name in shape.columns} | OPTIONAL_COLUMNS
        theirs = {
            new: name
            for name in columns
            if (new := ours.get(plain_name(name))) and new not in present and name not in self._named
        }
        shapes = matching(known, present) or matching(known, present | theirs.keys())
        shapes = [shape for shape in shapes if scope.finished_shape in (None, shape.name)]
        self._shapes = shapes[:1] if "input_ids" in present else shapes
        if scope.is_converted:
            self._shapes = list(map(as_loaded, self._shapes))

        self._unread = {name for name in OPTIONAL_COLUMNS.values() if plain_name(name) in scope.unread}
        not_ours = self._named | self._unread | {*(ROW_WEIGHTS if settings.weight_column else ())}
        self._marks = {name for name in self._not_ignored(MARK_COLUMNS) if name not in not_ours}
        self._was_mark: dict[str, bool] = {}  # in the first row that filled the column
        content = [name for name in CONTENT_COLUMNS if name not in not_ours]
        self.shapes = [
            shape._replace(optional=self._not_ignored([*shape.optional, *content, *sorted(self._marks)]))
            if shape.name not in ("text", "pre-tokenized")
            else shape
            for shape in self._shapes
        ]
        used = {name for shape in self.shapes for name in self._not_ignored(shape.columns)} | self._marks
        self._renames = {old: new for new, old in theirs.items() if new in used}
        self._written = {new: old for old, new in self._renames.items()}
        self.columns = (used & present) | self._renames.keys()
        self.marks = [name for name in columns if self._renames.get(name, name) in self._marks]
        self._drops_images = bool(self._ignored & IMAGE_COLUMNS) and IMAGE_COLUMNS.isdisjoint(map(plain_name, present))
        self._has_prompt_completion = {"prompt", "completion"} <= present
        if len(self._shapes) == 1:
            required = self._shapes[0].required
            self._note(sorted(self.columns - {*self.marks}) if "input_ids" in present else required, self._shapes[0])

    def ignores(self, column: str) -> bool:
        return plain_name(column) in self._ignored

    def _not_ignored(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in names if not self.ignores(name)))

    def __call__(self, raw: RawRows) -> ReadRows:
        rows: list[Chat | Text | BadRow] = []
        for row in python_rows(raw.batch):
            try:
                rows.append(self._with_system_prompt(self.read(row)))
            except BadRow as problem:
                rows.append(problem)
        return ReadRows(raw, rows)

    def _with_system_prompt(self, row: Chat | Text) -> Chat | Text:
        if self._system_prompt and isinstance(row, Chat) and row.messages[0]["role"] not in SYSTEM_ROLES:
            row.messages = [{"role": "system", "content": self._system_prompt}, *row.messages]
            row.prompt_length = row.prompt_length and row.prompt_length + 1
        return row

    def read(self, row: Row) -> Chat | Text:
        if len(row) == 1 and type(row.get("messages")) is list:  # fast path for the commonest row
            parsed = parse(row)
            if isinstance(parsed, Text) or (parsed.is_plain and not self._drops_images):
                return parsed
            return self._with_images(read_message_keys(parsed, self._ignored), [])
        row = self._renamed(row)
        shape = shape_of(row, self._shapes)
        converted, left = convert(row, shape)
        left = {name: value for name, value in left.items() if name not in self._named and not is_blank(value)}
        data = {name: left.pop(name) for name in self._unread.intersection(left)}  # another shape's, in a mixture
        images = take_images(left) if left else []
        cause = self._take_marks(left, shape, shape.name == "prompt/completion") if left else None
        if self._as_chat and shape.name == "prompt/completion" and isinstance(converted["prompt"], str):
            converted = as_exchange(converted["prompt"], converted["completion"])
        parsed = read_pair(left := left | converted, shape.required) if shape.is_preference else parse(converted)
        if isinstance(parsed, Text):
            parsed = text_with_optional_columns(parsed, left) if left else parsed
        else:
            parsed = with_chosen(parsed, left) if left else parsed
            parsed = parsed if parsed.is_plain else read_message_keys(parsed, self._ignored)
            parsed = with_optional_columns(parsed, left) if left else parsed
            parsed.tools = parsed.tools and list(map(nested_tool, parsed.tools))
        parsed = self._with_images(parsed, images)
        parsed.left_out = cause
        if left := left | data:
            parsed.unused = unused_columns(self._as_written(left))
        if new := [name for name in row if name not in left and self._written.get(name, name) not in self.readings]:
            self._note([name for name in new if not is_blank(row[name])], shape)
        return parsed

    def _with_images(self, row: Chat | Text, given: list[Json]) -> Chat | Text:
        if isinstance(row, Chat) and self._drops_images:
            return without_images(row)
        return with_images(row, given)

    def read_marks(self, row: Row) -> tuple[str | None, list[str]]:
        """Return why a pre-tokenized row is left out, if it is, and the mark columns that turned out to be data."""
        left = self._renamed({name: row[name] for name in self.marks if not is_blank(row.get(name))})
        cause = self._take_marks(left, self._shapes[0], self._has_prompt_completion)
        return cause, unused_columns(self._as_written(left))

    def deciding(self, row: Row) -> list[str]:
        """Return the columns, beside those of its dialect, without which this row would be trained differently."""
        names = {
            name: self._renames.get(name, name) for name in row if name in self.columns and not is_blank(row[name])
        }
        return [
            name
            for name, new in names.items()
            if (is_mark(new, row[name]) if new in self._marks else new in CONTENT_COLUMNS)
        ]

    def _take_marks(self, left: Row, shape: Shape, is_prompt_completion: bool) -> str | None:
        causes = []
        for name in [name for name in left if name in self._marks]:
            written, marks = self._written.get(name, name), is_mark(name, left[name])
            if self._was_mark.setdefault(name, marks) != marks:
                raise DataError(
                    f"The column {written!r} is true or false in some rows and not in others, so it may say which rows "
                    "to train, or be a class. To leave the false rows out, make it true, false or empty throughout. "
                    f"To train every row, set ignore_columns={[written]}."
                )
            if not marks:
                continue
            causes.append(cause_to_leave_out(name, written, left.pop(name), is_prompt_completion=is_prompt_completion))
            self._note([name], shape)
        return next(filter(None, causes), None)

    def _renamed(self, row: Row) -> Row:
        return {self._renames.get(name, name): value for name, value in row.items()} if self._renames else row

    def _as_written(self, row: Row) -> Row:
        return {self._written.get(name, name): value for name, value in row.items()}

    def _note(self, names: Iterable[str], shape: Shape) -> None:
        for name in names:
            if name != SOURCE_NAME:
                self.readings.setdefault(self._written.get(name, name), reading_of(name, shape))
