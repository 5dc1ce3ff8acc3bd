"""Paths and bytes to records that know their origin."""

from trl_ext.files.csv_files import read_csv
from trl_ext.files.json_files import read_json
from trl_ext.files.origin import ENTRY_COLUMN, LoadedDataset, Origin, PreparedEntry, origin_of, select_rows, with_origin
from trl_ext.files.paths import FORMATS, Location, find_files, format_of, is_saved_dataset, not_read
from trl_ext.files.spool import Spool
from trl_ext.files.text_files import Record, TextFile, read_document
from trl_ext.files.values import as_text, as_utf8, decoded
