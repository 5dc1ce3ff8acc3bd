"""Each dialect to one canonical row: a `Chat` or a `Text`."""

from trl_ext.rows.messages import REASONING_KEYS, Message, Tools, shown_role
from trl_ext.rows.names import ColumnNames, unknown_columns
from trl_ext.rows.shapes import (
    EXPECTED_COLUMNS,
    IMAGE_COLUMNS,
    SOURCES,
    SYSTEM_ROLES,
    TOKEN_COLUMNS,
    WEIGHTS,
    Chat,
    Shape,
    Text,
    known_shapes,
    matching,
    parse,
    parse_row,
)
