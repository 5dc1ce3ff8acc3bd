"""One engine that answers many prompts, and what puts a run's rows to it."""

from trl_ext.answering.answerer import Answerer, Prediction, room_for
from trl_ext.answering.batches import cost_of
from trl_ext.answering.engine import Engine
from trl_ext.answering.generation import Draws, Prompt
from trl_ext.answering.prompt_form import PromptForm, formats_in
from trl_ext.answering.prompts import Asked, prompts_of
from trl_ext.answering.questions import (
    MOST_QUESTIONS,
    Question,
    questions_in,
    questions_of,
    with_only_answers_trained,
    with_what_is_asked,
)
from trl_ext.answering.survey import Survey
from trl_ext.answering.suspects import RowLosses, Suspect, losses_of_answers, own_answers, ranked
