"""The trainer and its parts."""

from trl_ext.train.adapters import with_experts, without_the_tower
from trl_ext.train.collator import DataCollatorForCompletionOnlyLM, WithTokenColumns
from trl_ext.train.guards import SaveCheck
from trl_ext.train.image_collator import WithImages
from trl_ext.train.loss import target_weights
from trl_ext.train.memory import document_lengths, ladder_of, limit_of, longest_in, most_tokens_in
from trl_ext.train.model_source import ModelSource
from trl_ext.train.rate import adapter_rate, width_of
from trl_ext.train.resume import configured_checkpoint, last_complete_checkpoint, stored_options
from trl_ext.train.run_folder import locked
from trl_ext.train.setup import is_sharded
from trl_ext.train.trainer import SFTTrainer
