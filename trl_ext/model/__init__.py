"""Load, check, save and export a model."""

from trl_ext.model.base import (
    BASE_FOLDER,
    init_changes_base,
    point_adapter_at,
    require_adapter_loads,
    require_trained_weights_saved,
    save_base,
    why_base_differs,
)
from trl_ext.model.capacity import Capacity
from trl_ext.model.checks import NAN_FIX, require_finite, require_targets_matched, require_trainable
from trl_ext.model.export_folder import takes_default
from trl_ext.model.exporting import export
from trl_ext.model.fingerprint import Fingerprint, Logits, Trial
from trl_ext.model.gguf import export_gguf
from trl_ext.model.held_out import HeldOut
from trl_ext.model.loading import base_of, context_of, is_adapter, load_model, load_processing_class
from trl_ext.model.precision import half_precision_weights, upcast
from trl_ext.model.processor import load_processor
from trl_ext.model.record import ModelRecord
from trl_ext.model.restoring import restore_weights
from trl_ext.model.run_files import (
    ADAPTER_FILE,
    RECIPE_FILE,
    STATE_FILE,
    STATE_VERSION,
    TRAINER_STATE_FILE,
    recipe_of,
    stored_adapter,
    stored_run,
)
from trl_ext.model.saving import (
    name_the_models_in_card,
    obstacle_to_saving,
    repair_config,
    repair_generation_config,
    writing_weights,
)
from trl_ext.model.stopping import add_stops, require_whole_stops, stop_ids_of, trained_stop_ids
from trl_ext.model.token_rows import adopt_rows, can_take_rows, expose_output_bias, teach_unlearned_tokens
