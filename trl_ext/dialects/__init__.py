"""Turn a row of any dialect into one canonical row: a `Chat` or a `Text`."""

from trl_ext.dialects.canonical import IMAGE_MARK, REASONING_KEYS, SYSTEM_ROLES, Chat, Message, Text, Tools
from trl_ext.dialects.columns.flags import as_boolean, is_blank
from trl_ext.dialects.columns.images import (
    IMAGE_COLUMNS,
    TYPED_MARK,
    images_of,
    listed_images,
    messages_with,
    with_columns_of_images,
    with_each_image,
)
from trl_ext.dialects.columns.marks import MARK_COLUMNS, MEDIA, ROW_WEIGHTS, VAGUE_MARKS, as_number
from trl_ext.dialects.columns.optional import CONTENT_COLUMNS, OPTIONAL_COLUMNS
from trl_ext.dialects.columns.readings import IGNORED, SPLIT, reading_of, require_not_merged
from trl_ext.dialects.columns.unused import count_unused, further_keys, texts_in, unused_columns, words_in, worth_naming
from trl_ext.dialects.converters import with_message_cells
from trl_ext.dialects.messages.image_parts import GEMINI_FILES, IMAGE_TYPES
from trl_ext.dialects.messages.normalize import is_message, normalize_messages, shown_role
from trl_ext.dialects.messages.turns import join_calls, untag_results
from trl_ext.dialects.plain import convert_plain
from trl_ext.dialects.reader import ColumnScope, ReadRows, RowReader
from trl_ext.dialects.shapes import (
    TEXT_COLUMNS,
    Shape,
    convert,
    is_metadata,
    known_shapes,
    matching,
    parse,
    shape_of,
)
