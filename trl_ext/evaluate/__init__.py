"""Score a model on held-out rows, and let it answer them."""

from trl_ext.evaluate.answers import answer
from trl_ext.evaluate.examples import held_out_questions, single_examples
from trl_ext.evaluate.results import evaluation_page, evaluation_text, figures
from trl_ext.evaluate.scores import score
