"""Each dialect to one canonical row: a `Chat` or a `Text`."""

from trl_ext.rows.canonical import REASONING_KEYS, SYSTEM_ROLES, Chat, Message, Text, Tools
from trl_ext.rows.dialects import SOURCES, TOKEN_COLUMNS, WEIGHTS, with_message_cells
from trl_ext.rows.further import FURTHER_COLUMNS
from trl_ext.rows.images import IMAGE_COLUMNS, has_images, is_filled
from trl_ext.rows.marks import class_columns
from trl_ext.rows.messages import normalize_messages, shown_role
from trl_ext.rows.names import ColumnNames, listed, plain_name, unknown_columns
from trl_ext.rows.plain import convert_plain
from trl_ext.rows.reader import RowReader
from trl_ext.rows.readings import IGNORED, SPLIT, reading_of, require_not_merged
from trl_ext.rows.shapes import EXPECTED_COLUMNS, Shape, convert, is_settings, known_shapes, parse
from trl_ext.rows.turns import join_calls, untag_results
from trl_ext.rows.unused import count_unused, further_keys, texts_in, unused_columns, worth_naming
