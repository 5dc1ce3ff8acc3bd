"""Score a model on held-out rows, let it answer them or chat, and compare a server's answers with its own."""

from trl_ext.evaluation.answers import Answer
from trl_ext.evaluation.chat import Conversation, open_image
from trl_ext.evaluation.evaluator import Evaluator, answers_to, evaluate, settings_of_run
from trl_ext.evaluation.page import run_page
from trl_ext.evaluation.results import Evaluation
from trl_ext.evaluation.served import compare_with_server
from trl_ext.evaluation.verdict import answer_verdict, drift_alarm, drift_verdict, earlier_verdict, loss_verdict
from trl_ext.evaluation.views import answer_lines
