"""Paths and bytes to records that know their origin."""

from trl_ext.files.json_lines import LineBlock
from trl_ext.files.origin import ENTRY_COLUMN, LoadedDataset, Origin, PreparedEntry, origin_of, select_rows, with_origin
from trl_ext.files.parts import Part, PartKey, parts_found
from trl_ext.files.paths import (
    FORMATS,
    Found,
    Location,
    files_under,
    find_files,
    format_of,
    is_saved_dataset,
    not_read,
    some_of,
)
from trl_ext.files.readers import Readers, Source, row_by_row
from trl_ext.files.records import Record, Tell
from trl_ext.files.split_names import HELD_OUT, NamedSplit, mentions, splits_by_name, splits_of_keys, standard_split
from trl_ext.files.spool import Spool
from trl_ext.files.tables import TableRow
from trl_ext.files.typed_rows import dataset_records, read_frame, read_objects
from trl_ext.files.values import MAX_ROW_CHARACTERS, TOO_LARGE, as_json, as_text, as_utf8, decoded, is_python_literal
