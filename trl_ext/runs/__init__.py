"""A run's folder: all that is read from it, and each write to it."""

from trl_ext.runs.held_out import HeldOut
from trl_ext.runs.model_source import ModelSource
from trl_ext.runs.ownership import Owner, is_model_card, locked
from trl_ext.runs.recorder import Recorder, hide_secrets
from trl_ext.runs.resuming import (
    changes_since,
    checkpoint_to_resume,
    configured_checkpoint,
    data_seed,
    match_token_rows,
    require_same_batches,
    run_identity,
    run_state,
    unprepared_identity,
    with_stored_options,
)
from trl_ext.runs.run import LOSSES_FILE, RECIPE_FILE, STATE_FILE, Run
from trl_ext.runs.sameness import option_changes
from trl_ext.runs.training_data import shows_its_prompts, trained_among, trained_rows
