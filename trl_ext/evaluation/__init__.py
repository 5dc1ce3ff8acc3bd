"""Score a model on held-out rows, let it answer them, and compare a server's answers with those."""

from trl_ext.evaluation.answers import Answer, forget_generation_config
from trl_ext.evaluation.evaluator import Evaluator, answers_to, evaluate, rows_to_evaluate, settings_of_run
from trl_ext.evaluation.page import run_page
from trl_ext.evaluation.served import compare_with_server
from trl_ext.evaluation.server import Server
from trl_ext.evaluation.views import answer_lines
