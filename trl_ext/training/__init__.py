"""The trainer and its parts."""

from trl_ext.training.collator import DataCollatorForCompletionOnlyLM
from trl_ext.training.resume import TRAINER_STATE_FILE, last_complete_checkpoint
from trl_ext.training.trainer import SFTTrainer
