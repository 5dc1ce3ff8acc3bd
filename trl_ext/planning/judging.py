"""How much of its time a run spends on answers: to choose its checkpoint, and for the metric of its verdict.

Costs are estimated, in tokens of one rank's forward pass. A measured time would make the same command choose otherwise
on another day.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import yaml
from datasets import Dataset

from trl_ext.answering import Question, Survey, cost_of, questions_of, room_for
from trl_ext.fold import Splitter
from trl_ext.memory import distinct_share
from trl_ext.metrics import Metric, Task, leading_figure
from trl_ext.planning.choices import likely_resumed
from trl_ext.planning.options import Choice
from trl_ext.planning.plans import Plan
from trl_ext.training import planned_steps

LEAST_ANSWERS = 8
_PASSES_OF_A_STEP = 3  # forward, and twice that backward
_SHARE_FOR_CHECKPOINTS, _SHARE_FOR_THE_VERDICT = 0.1, 0.2  # of the training's cost
_PASSES_FOR_ANY_VERDICT = 400  # which even the shortest run may take


def metric_choices(plan: Plan) -> Iterator[Choice]:
    """Choose the checkpoint by the task's metric, if that is exact and cheap."""
    config, task, given = plan.config, plan.task, plan.options.given
    if not (task and "eval" in plan.splits and config.eval_strategy != "no"):
        return
    if "metric_for_best_model" in given:
        if "loss" not in config.metric_for_best_model and config.metric is None:
            yield Choice({"metric": "auto"}, "metric_for_best_model needs answers at each evaluation")
        return
    metric = Metric.of(config.metric)
    if not config.load_best_model_at_end or (task.kind == "text" and not metric.function):
        return
    held_out, name = Survey(plan.splits["eval"]), leading_figure(task.kind, metric)
    questions = questions_of(held_out.prepared, held_out.stops)
    if not questions or (name == "tool_arguments_right" and not held_out.share_of_calls):
        return
    if config.metric is None and not _is_cheap(plan, task, questions):
        return
    reason = f"the checkpoint with the highest held-out {name} is kept, and of equal ones that with the lowest loss"
    yield Choice({"metric": "auto", "metric_for_best_model": name}, reason)


def _is_cheap(plan: Plan, task: Task, questions: list[Question]) -> bool:
    """A run that is resumed keeps its choice, though it may now have other devices."""
    with suppress(yaml.YAMLError):
        if (resumed := likely_resumed(plan.options)) and resumed.recipe:
            return bool(resumed.recipe.get("metric"))
    config, steps = plan.config, planned_steps(plan.config, plan.reports["train"])
    every = plan.reports["train"].steps_per_epoch if config.eval_strategy == "epoch" else config.eval_steps
    evaluations = steps / (every or steps) if every is None or every >= 1 else 1 / every
    is_cheap = math.ceil(evaluations) * _cost_after(plan, questions) < _SHARE_FOR_CHECKPOINTS * _training_cost(plan)
    return is_cheap and affordable(plan, task, questions) == len(questions)


def affordable(plan: Plan, task: Task, questions: Sequence[Question]) -> int:
    """Return how many of the questions the verdict can ask before and after training, which may be none."""
    budget = max(_SHARE_FOR_THE_VERDICT * _training_cost(plan), _PASSES_FOR_ANY_VERDICT * _overhead(plan))
    count, least = len(questions), min(LEAST_ANSWERS, len(questions))
    while count and _cost_before(plan, task, questions[:count]) + _cost_after(plan, questions[:count]) > budget:
        count = max(count * 3 // 4, least) if count > least else 0
    return count


def _overhead(plan: Plan) -> int:
    return Splitter.on(plan.options.hardware.device_type, has_recurrence=False).overhead


def _training_cost(plan: Plan) -> float:
    config, prepared, processes = plan.config, plan.splits["train"], plan.options.processes
    steps, report = planned_steps(config, prepared.report), prepared.report
    rows = config.per_device_train_batch_size * config.gradient_accumulation_steps
    tokens = rows * report.tokens / max(report.packs or report.examples, 1)  # of a rank's step
    if isinstance(prepared.dataset, Dataset) and report.steps_per_epoch:
        tokens = report.tokens / report.steps_per_epoch / processes * distinct_share(prepared, config)
    return _PASSES_OF_A_STEP * steps * (tokens + _overhead(plan))


def _cost(plan: Plan, questions: Sequence[Question], lengths: list[int]) -> float:
    prompts = [question.as_prompt for question in questions]
    return cost_of(prompts, lengths, plan.options.hardware.device_type, plan.options.processes)


def _cost_after(plan: Plan, questions: Sequence[Question]) -> float:
    return _cost(plan, questions, [len(question.reference) for question in questions])


def _cost_before(plan: Plan, task: Task, questions: Sequence[Question]) -> float:
    """An untuned model may use all of its room, and has every class scored."""
    branches = len(questions) * sum(map(len, task.branches.values())) / plan.options.processes
    return _cost(plan, questions, [room_for(task, questions)] * len(questions)) + branches
