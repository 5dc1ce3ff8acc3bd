"""Tell what kind of answers a run has, and judge a model's answers by that. All of it works on text."""

from trl_ext.metrics.answer import Answer
from trl_ext.metrics.faults import Fault, faults_among, likely_typos
from trl_ext.metrics.figure import Figure, difference
from trl_ext.metrics.forms import is_json
from trl_ext.metrics.option import Metric, MetricOption, name_of, require_metric
from trl_ext.metrics.scoring import confusion, figures_of, is_right, leading_figure
from trl_ext.metrics.task import (
    KINDS,
    Kind,
    Task,
    add_classes,
    are_classes,
    classes_among,
    is_a_label,
    kind_of,
    may_be_classes,
)
