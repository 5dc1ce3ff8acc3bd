"""Judge a model on held-out rows, let it answer a file or chat, and compare a server's answers with its own."""

from trl_ext.evaluation.chat import Conversation, open_image
from trl_ext.evaluation.evaluator import Compared, Evaluator, evaluate, settings_of_run
from trl_ext.evaluation.findings import label_of, leading_name, never_predicted, shown, with_interval
from trl_ext.evaluation.page import run_page
from trl_ext.evaluation.predicting import predict
from trl_ext.evaluation.results import Evaluation, answer_figures
from trl_ext.evaluation.served import compare_with_server
from trl_ext.evaluation.suspects import first_suspects
from trl_ext.evaluation.verdict import (
    answer_verdict,
    drift_alarm,
    drift_verdict,
    earlier_verdict,
    loss_verdict,
    task_verdict,
)
