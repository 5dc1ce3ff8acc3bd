"""Prefix sharing. To "fold" a batch is to lay its sequences out as a prefix tree, in one row without padding.

The model then computes each shared prefix once. A "place" is an index into the flattened batch.
"""

from trl_ext.fold.adapters import fast_adapters
from trl_ext.fold.checkpointing import AS_CONFIGURED, LEVELS, CheckpointLevel, layers_in
from trl_ext.fold.dealing import deal, loads_of
from trl_ext.fold.hooks import rope_depends_on_length, sequences_of
from trl_ext.fold.micro_batches import Cut, MicroBatch, Sequences, Splitter
from trl_ext.fold.recurrence import recurrent_layers
from trl_ext.fold.scorer import Scorer, TokenScores
from trl_ext.fold.soft_targets import FIRST_SOFT_LABEL, SoftBatch, SoftTargets
from trl_ext.fold.strategy import FoldOptions, is_prompt_tuned
from trl_ext.fold.support import other_loss, steps_after_backward, takes_our_step
