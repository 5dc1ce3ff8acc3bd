"""Judge the model by its task at each evaluation, and let the loss break ties between checkpoints."""

import math
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from weakref import WeakKeyDictionary

from transformers import TrainerState

from trl_ext.answering import Answerer, Engine, PromptForm, Question, Survey, questions_of, room_for
from trl_ext.core import AnyDataset, Row
from trl_ext.errors import DataError, UsageError
from trl_ext.metrics import Answer, Metric, Task, figures_of
from trl_ext.model import all_stop_ids
from trl_ext.prepare import Prepared
from trl_ext.render import Renderer
from trl_ext.training.data import TrainingData

_ROWS_READ_AT_A_STOP = 100_000


class Judge:
    """Knows a run's task, and asks its model. Every rank must make each call that takes an `Engine`."""

    def __init__(self, data: TrainingData, parent: Task | None) -> None:
        """`parent` is the task of the run that this one continues."""
        self._parent = parent
        self.data, self.metric = data, Metric.of(getattr(data.config, "metric", None))
        self._questions: WeakKeyDictionary[AnyDataset, list[Question]] = WeakKeyDictionary()

    @property
    def is_on(self) -> bool:
        return getattr(self.data.config, "metric", None) is not None

    @cached_property
    def task(self) -> Task | None:
        training = self.data.splits.get("train")
        return (
            Survey(training).task(self.metric.kind, self._parent) if training and not self.data.mode.collator else None
        )

    def stored_task(self, *, is_urgent: bool) -> Row | None:
        """A scheduler may allow only seconds for a checkpoint, and the model must be saved whatever the data does."""
        if is_urgent and "task" not in vars(self) and self.data.reports["train"].rows_in > _ROWS_READ_AT_A_STOP:
            return None
        with suppress(DataError, OSError):
            return asdict(self.task) if self.task else None
        return None

    @cached_property
    def stored_prompt_form(self) -> Row | None:
        with suppress(DataError, OSError):
            return asdict(PromptForm.of(training)) if (training := self.data.splits.get("train")) else None
        return None

    def answerer(self, engine: Engine) -> Answerer:
        preparation, report = self.data.splits["train"].preparation, self.data.reports["train"]
        renderer = Renderer(preparation.processing_class, preparation.settings)
        stops = all_stop_ids(report.stop_tokens or renderer.stops, engine.model, engine.tokenizer)
        return Answerer(engine, renderer, stops, self.task or Task())

    def questions(self, prepared: Prepared, engine: Engine) -> list[Question]:
        if prepared.dataset not in self._questions:
            self._questions[prepared.dataset] = questions_of(prepared, self.answerer(engine).stops)
        return self._questions[prepared.dataset]

    def logs(self, answers: list[Answer], prefix: str) -> dict[str, float]:
        """The figures of single classes and fields are left to `evaluate`."""
        figures = figures_of(answers, self.task or Task(), self.metric)
        return {f"{prefix}_{name}": figure.value for name, figure in figures.items() if "/" not in name}

    def require_answers(self, name: str, dataset: object, engine: Engine) -> list[Question]:
        """Return the questions of an evaluation set, or say why `metric` can't judge it."""
        prepared = self.data.prepared_as(dataset)
        if not (self.task and prepared and (questions := self.questions(prepared, engine))):
            raise UsageError(
                f"metric is set, and the {name} dataset has no answers to judge. That needs chats, completions or a "
                "response_template, which the trainer prepares and labels itself. Unset metric."
            )
        engine.require_fit([question.as_prompt for question in questions], room_for(self.task, questions))
        if self.metric.function:
            reference = self.answerer(engine).expected(questions[0])
            self.metric.score(reference, reference, questions[0].row)
        return questions


def is_a_better_tie(metrics: Row, state: TrainerState, name: str) -> bool:
    """Whether an evaluation equals the best in the metric of this `name`, and has a lower loss."""
    key = name if name.startswith("eval_") else f"eval_{name}"
    losses = [loss for loss in metrics if loss.endswith("_loss") and key.startswith(loss.removesuffix("loss"))]
    if not losses or metrics[key] != state.best_metric:
        return False
    loss = max(losses, key=len)  # of the same evaluation set
    best = (entry[loss] for entry in state.log_history if entry["step"] == state.best_global_step and loss in entry)
    return metrics[loss] < next(best, -math.inf)
