"""Score a model's tokens with each shared prefix computed once. It needs no trainer."""

from trl_ext.fold.hooks import documents_of
from trl_ext.fold.memory.device import (
    GPU_CONTEXT,
    host_memory,
    is_out_of_memory,
    memory_in_use,
    optimizer_ratio,
    used_and_free,
)
from trl_ext.fold.memory.plan import MARGIN, MOST_TOKENS, Budget, Cutting, MemoryPlan
from trl_ext.fold.memory.recompute import AS_CHOSEN, LADDER, Recompute
from trl_ext.fold.memory.trace import PassMemory
from trl_ext.fold.memory.twin import Sizes, faked, meta_model
from trl_ext.fold.passes import Cut, Documents
from trl_ext.fold.plan import FoldOptions, is_prompt_tuned
from trl_ext.fold.scorer import Scorer, TokenScores
