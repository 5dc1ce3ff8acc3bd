"""Score a model on held-out rows, and let it answer them."""

from trl_ext.evaluation.evaluator import Evaluator, evaluate, rows_to_evaluate, settings_of_run
