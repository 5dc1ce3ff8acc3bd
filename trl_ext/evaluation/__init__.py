"""Score a model on held-out rows, and let it answer them."""

from trl_ext.evaluation.answers import answer
from trl_ext.evaluation.examples import held_out_questions, single_examples
from trl_ext.evaluation.results import evaluation_page, evaluation_text, figures
from trl_ext.evaluation.scores import score
