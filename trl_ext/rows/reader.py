"""The rows of one dataset, whose columns are known before its first row is read."""

from collections.abc import Collection, Iterable

from trl_ext.errors import DataError
from trl_ext.files import ENTRY_COLUMN
from trl_ext.rows.canonical import Chat, Text
from trl_ext.rows.flags import is_blank
from trl_ext.rows.further import CONTENT_COLUMNS, FURTHER_COLUMNS, text_with_further_columns, with_further_columns
from trl_ext.rows.marks import MARK_COLUMNS, ROW_WEIGHTS, cause_to_leave_out, is_mark
from trl_ext.rows.message_keys import read_message_keys
from trl_ext.rows.names import plain_name
from trl_ext.rows.preferences import read_pair, with_chosen
from trl_ext.rows.readings import IGNORED, reading_of
from trl_ext.rows.shapes import Shape, convert, known_shapes, matching, parse, shape_of
from trl_ext.rows.tools import without_flat_tools
from trl_ext.rows.unused import unused_columns
from trl_ext.settings import Settings
from trl_ext.support import Row


class RowReader:
    shapes: list[Shape]  # those that fit, each with all the optional columns that a row of it may bring
    columns: set[str]  # those that are read
    readings: dict[str, str]  # for the report: how each column was read in the rows so far

    def __init__(self, columns: Collection[str], settings: Settings, classes: Collection[str] = ()) -> None:
        """`classes` are the columns that are known to be data, though they have a mark's name."""
        self._ignored = set(map(plain_name, settings.ignore_columns or ()))
        self._named = {settings.weight_column, settings.source_column, ENTRY_COLUMN}  # used by later stages
        self.readings = {name: IGNORED for name in columns if self.ignores(name)}
        for name, reading in ((settings.weight_column, "the row's weight"), (settings.source_column, "the source")):
            self.readings |= {name: reading} if name else {}
        columns = [name for name in columns if not self.ignores(name)]

        prefer_text = bool(settings.response_template) or not settings.wants_answers_only
        known, present = known_shapes(settings.dataset_text_field, prefer_text=prefer_text), set(columns)
        # A name in other case counts where no column has the name itself. Ids are read by their exact names.
        ours = {name.lower(): name for shape in known[1:] for name in shape.columns} | FURTHER_COLUMNS
        theirs = {
            new: name
            for name in columns
            if (new := ours.get(plain_name(name))) and new not in present and name not in self._named
        }
        shapes = matching(known, present) or matching(known, present | theirs.keys())
        self._shapes = shapes[:1] if "input_ids" in present else shapes

        not_ours = self._named | {*(ROW_WEIGHTS if settings.weight_column else ())}
        self._marks = {name for name in self._not_ignored(MARK_COLUMNS) if name not in not_ours}
        self._marks -= set(map(plain_name, classes))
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
        self._has_prompt_completion = {"prompt", "completion"} <= present
        if len(self._shapes) == 1:
            required = self._shapes[0].required
            self._note(sorted(self.columns - {*self.marks}) if "input_ids" in present else required, self._shapes[0])

    def ignores(self, column: str) -> bool:
        return plain_name(column) in self._ignored

    def _not_ignored(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for name in names if not self.ignores(name)))

    def read(self, row: Row) -> Chat | Text:
        if len(row) == 1 and type(row.get("messages")) is list:  # the commonest row, spared the rest
            parsed = parse(row)
            return parsed if isinstance(parsed, Text) or parsed.is_plain else read_message_keys(parsed, self._ignored)
        row = self._renamed(row)
        shape = shape_of(row, self._shapes)
        converted, left = convert(row, shape)
        left = {name: value for name, value in left.items() if name not in self._named and not is_blank(value)}
        cause = self._take_marks(left, shape, shape.name == "prompt/completion") if left else None
        parsed = read_pair(left := left | converted, shape.required) if shape.is_preference else parse(converted)
        if isinstance(parsed, Text):
            parsed = text_with_further_columns(parsed, left) if left else parsed
        else:
            parsed = with_chosen(parsed, left) if left else parsed
            parsed = parsed if parsed.is_plain else read_message_keys(parsed, self._ignored)
            parsed = with_further_columns(parsed, left) if left else parsed
            parsed.tools = parsed.tools and without_flat_tools(parsed.tools)
        parsed.left_out = cause
        if left:
            parsed.unused = unused_columns(self._as_written(left))
        if new := [name for name in row if name not in left and self._written.get(name, name) not in self.readings]:
            self._note([name for name in new if not is_blank(row[name])], shape)
        return parsed

    def read_marks(self, row: Row) -> tuple[str | None, list[str]]:
        """For a pre-tokenized row: the cause for which it is left out, and the columns that turned out to be data."""
        left = self._renamed({name: row[name] for name in self.marks if not is_blank(row.get(name))})
        cause = self._take_marks(left, self._shapes[0], self._has_prompt_completion)
        return cause, unused_columns(self._as_written(left))

    def deciding(self, row: Row) -> list[str]:
        """The columns, beside those of its dialect, without which this row would be trained differently."""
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
            if name != ENTRY_COLUMN:
                self.readings.setdefault(self._written.get(name, name), reading_of(name, shape))
