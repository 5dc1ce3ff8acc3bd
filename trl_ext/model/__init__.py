"""What is done with a trained model: scoring it, letting it answer, and exporting it."""

from trl_ext.model.answers import Question, answer, questions_in
from trl_ext.model.evaluation import evaluation_page, evaluation_text, figures
from trl_ext.model.merging import export, trained_stop_ids
from trl_ext.model.scores import score
