"""The order of the stages, and the ways into them: files, datasets, streams, the cache and prepared folders."""

from trl_ext.pipeline.holdout import hold_out, training_and_held_out
from trl_ext.pipeline.identity import RULES, DataDigest, Identity, differences, with_later_options
from trl_ext.pipeline.intake import join
from trl_ext.pipeline.load import Loader, load_data
from trl_ext.pipeline.prepare import Preparation, Prepared, prepare_dataset, steps_per_epoch, without_sources
from trl_ext.pipeline.prepared_folder import is_prepared, read_saved, require_unused, write_prepared
from trl_ext.pipeline.split_column import split_by_column
from trl_ext.pipeline.splits import NoSuchSplit, Splits
from trl_ext.pipeline.stages import Pipeline
from trl_ext.pipeline.streams import PreparedStream, Stream, StreamRows
