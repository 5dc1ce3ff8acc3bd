"""Score a model's tokens with each shared prefix computed once. It needs no trainer."""

from trl_ext.fold.plan import FoldOptions, is_prompt_tuned
from trl_ext.fold.scorer import Scorer
