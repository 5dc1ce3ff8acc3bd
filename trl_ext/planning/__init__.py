"""From a model's name, data and options to a `Plan`, and from that to a `Run`."""

from trl_ext.planning.api import plan, train
from trl_ext.planning.evaluating import evaluate_request
from trl_ext.planning.options import Request, as_typed, option_parser
from trl_ext.planning.planner import Purpose, make_plan
from trl_ext.planning.plans import Plan
from trl_ext.planning.running import train_request
