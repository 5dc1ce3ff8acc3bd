"""Load files, folders, mixtures and Hub datasets, and choose their splits."""

from trl_ext.load.data import STREAMED_ROWS, first_rows, load_data, with_portable_images
from trl_ext.load.finding_images import has_images, sign_of_a_lost_image, sign_of_unread_images
from trl_ext.load.intake import join
from trl_ext.load.loaded import SETTLED, loadings_of, marked, reading_options
from trl_ext.load.local import is_local
from trl_ext.load.mixture import DatasetConfig
from trl_ext.load.names import listed
from trl_ext.load.origin import LoadedDataset, Origin, PreparedEntry, origin_of, select_rows, with_origin
from trl_ext.load.questions import require_columns_settled
from trl_ext.load.run_data import DataSpec, load_as_the_run_did, load_splits
from trl_ext.load.saved import CHATS_FILE, MANIFEST_FILE, MANIFEST_VERSION, is_prepared
from trl_ext.load.scope import finished_shape, rows_in, scope_of
from trl_ext.load.splits.digests import Exchange, image_paths, readable_rows, row_digests, row_exchanges
from trl_ext.load.splits.holdout import NothingToHoldOut, training_and_held_out
from trl_ext.load.splits.seen import Seen
from trl_ext.load.splits.split_column import validation_and_test
from trl_ext.load.unanswered import NUMBER, STAND_IN, UnansweredReader
