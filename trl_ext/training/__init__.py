"""The trainer and its parts. Each part takes values, and only the trainer knows TRL's."""

from trl_ext.training.collators import DataCollatorForCompletionOnlyLM, WithImages, WithTokenColumns
from trl_ext.training.data import TrainingData, planned_steps, stream_in
from trl_ext.training.data_mode import DataMode, choose_data_mode
from trl_ext.training.guards import AtTrainBegin, SaveCheck
from trl_ext.training.loss import target_weights
from trl_ext.training.model_setup import NeedsAWholeModel
from trl_ext.training.nodes import can_load_checkpoints
from trl_ext.training.planned import PlannedTrainer
from trl_ext.training.signals import surviving_closed_output
from trl_ext.training.trainer import SFTTrainer
from trl_ext.training.trl_seams import overridden
