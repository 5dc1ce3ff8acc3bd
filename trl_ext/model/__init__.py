"""Load, check, save and export a model."""

from trl_ext.model.capacity import Capacity
from trl_ext.model.checks import NAN_FIX, local_shard, require_finite, require_trainable, unmatched_targets
from trl_ext.model.export import export_run
from trl_ext.model.loading import base_of, context_of, is_adapter, load_model, load_processing_class
from trl_ext.model.run_files import (
    RECIPE_FILE,
    STATE_FILE,
    STATE_VERSION,
    TRAINER_STATE_FILE,
    stored_adapter,
    stored_run,
)
from trl_ext.model.saving import name_the_models_in_card, obstacle_to_saving, repair_generation_config, stale_files
from trl_ext.model.stopping import ignored_stops, stop_ids_of, trained_stop_ids
from trl_ext.model.token_rows import adopt_rows, can_take_rows, expose_output_bias, teach_unlearned_tokens
