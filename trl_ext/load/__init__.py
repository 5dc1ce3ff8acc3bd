"""Load files, folders, mixtures and Hub datasets, and choose their splits."""

from trl_ext.load.classes import class_columns
from trl_ext.load.data import STREAMED_ROWS, first_rows, load_data, with_portable_images
from trl_ext.load.intake import join
from trl_ext.load.local import is_local
from trl_ext.load.names import listed
from trl_ext.load.origin import LoadedDataset, Origin, PreparedEntry, origin_of, select_rows, with_origin
from trl_ext.load.run_data import DataSpec, load_splits
from trl_ext.load.saved import CHATS_FILE, MANIFEST_FILE, MANIFEST_VERSION, is_prepared
from trl_ext.load.splits.holdout import row_digests, training_and_held_out
