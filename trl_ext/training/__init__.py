"""The trainer and its parts."""

from trl_ext.training.collator import DataCollatorForCompletionOnlyLM
from trl_ext.training.model_guard import Capacity
from trl_ext.training.resume import (
    RECIPE_FILE,
    TRAINER_STATE_FILE,
    configured_checkpoint,
    last_complete_checkpoint,
    stored_options,
    stored_run,
)
from trl_ext.training.saved_models import base_of, is_adapter, load_model, load_processing_class
from trl_ext.training.saving import repair_generation_config
from trl_ext.training.stopping import stop_ids
from trl_ext.training.trainer import SFTTrainer
from trl_ext.training.trl_arguments import context_of
