"""Replay: hold a model to its own first predictions on unrelated prompts, and measure how far it has drifted there."""

from trl_ext.replay.drift import Drift, Unrelated, drift_of
from trl_ext.replay.forms import ChatForms
from trl_ext.replay.habits import habit_of, some_answers
from trl_ext.replay.plan import USUAL_FRACTION, ReplayPlan, replay_obstacle
from trl_ext.replay.predictor import Predictor
from trl_ext.replay.samples import Pools, Sample
from trl_ext.replay.writing import Writer
