"""Load and check a model, fit an adapter to it, and record what was trained."""

from trl_ext.model.adapters import adapter_rate, adopt_tower, fit_adapter, hidden_size_of, weightless_model
from trl_ext.model.base import (
    PUSHING_FIX,
    init_changes_base,
    point_adapter_at,
    require_adapter_loads,
    require_trained_weights_saved,
    save_base,
    why_base_differs,
)
from trl_ext.model.capacity import Capacity
from trl_ext.model.checks import NAN_FIX, require_finite, require_trainable
from trl_ext.model.fingerprint import Fingerprint, Logits, Trial, dtype_name, trial_ids
from trl_ext.model.generating import plain_generation
from trl_ext.model.loading import ADAPTER_FILE, load_adapter, stored_adapter
from trl_ext.model.precision import half_precision_weights, keep_4bit_weights_trainable, upcast
from trl_ext.model.processor import load_processor
from trl_ext.model.record import RECORD_FILE, ModelRecord, commit_of
from trl_ext.model.restoring import restore_weights, stored_tensors
from trl_ext.model.saving import (
    name_the_models_in_card,
    obstacle_to_saving,
    repair_config,
    repair_generation_config,
    writing_weights,
)
from trl_ext.model.stopping import add_stops, all_stop_ids, require_whole_stops, stop_ids_of
from trl_ext.model.token_rows import (
    adopt_rows,
    can_take_rows,
    expose_output_bias,
    teach_unlearned_tokens,
    unlearned_tokens,
)
