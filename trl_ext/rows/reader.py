"""The rows of one dataset, whose columns are known before its first row is read."""

from collections.abc import Collection

from trl_ext.files import ENTRY_COLUMN
from trl_ext.rows.canonical import Chat, Text
from trl_ext.rows.names import plain_name
from trl_ext.rows.shapes import Shape, convert, known_shapes, matching, parse, shape_of
from trl_ext.rows.unused import unused_columns
from trl_ext.settings import Settings
from trl_ext.support import Row


class RowReader:
    def __init__(self, columns: Collection[str], settings: Settings) -> None:
        prefer_text = bool(settings.response_template) or not settings.wants_answers_only
        known, present = known_shapes(settings.dataset_text_field, prefer_text=prefer_text), set(columns)
        self._named = {settings.weight_column, settings.source_column, ENTRY_COLUMN}  # used by later stages
        # A name in other case counts where no column has the name itself. Ids are read by their exact names.
        ours = {name.lower(): name for shape in known[1:] for name in shape.columns if name not in present}
        theirs = {ours[plain_name(n)]: n for n in columns if plain_name(n) in ours and n not in self._named}
        self.shapes = _fitting(known, present, prefer_text) or _fitting(known, present | theirs.keys(), prefer_text)
        used = {name for shape in self.shapes for name in shape.columns}
        self._renames = {old: new for new, old in theirs.items() if new in used}
        self.columns = used | self._renames.keys()
        self.readings: dict[str, str] = {}  # for the report: how each column is read

    def read(self, row: Row) -> Chat | Text:
        if len(row) == 1 and type(row.get("messages")) is list:  # the commonest row, spared the rest
            return parse(row)
        if self._renames:
            row = {self._renames.get(name, name): value for name, value in row.items()}
        converted, left = convert(row, shape_of(row, self.shapes))
        parsed = parse(converted)
        if left:
            parsed.unused = unused_columns({name: value for name, value in left.items() if name not in self._named})
        return parsed


def _fitting(known: list[Shape], columns: set[str], prefer_text: bool) -> list[Shape]:
    shapes = matching(known, columns)
    if "input_ids" in columns:
        return shapes[:1]
    first = [shape for shape in shapes if not shape.is_fallback]
    if first and (prefer_text or first[0].name != "text"):
        return first
    return shapes[len(first) :] + first  # plain text can't tell where its answer is
