"""Ask a run's model its held-out prompts, before step 1 and once it is saved. Every rank must make each call."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice

from trl_ext.answering import Answerer, Question, questions_in, questions_of, room_for, with_only_answers_trained
from trl_ext.core import Row
from trl_ext.errors import warn
from trl_ext.evaluation import (
    answer_figures,
    first_suspects,
    label_of,
    leading_name,
    never_predicted,
    task_verdict,
    with_interval,
)
from trl_ext.memory import is_out_of_memory
from trl_ext.metrics import Answer
from trl_ext.planning.judging import LEAST_ANSWERS, affordable
from trl_ext.planning.plans import Plan
from trl_ext.training import PlannedTrainer

_LONGEST_SAMPLE = 512  # tokens of an answer that is only shown
_ROWS_OF_A_CLASS, _CLASSES_TRIED = 8, 32


@dataclass
class Findings:
    lines: list[str] = field(default_factory=list)  # which open the verdict
    judged: Row | None = None  # the answers and their figures
    suspects: list[Row] = field(default_factory=list)


@dataclass
class Examiner:
    trainer: PlannedTrainer
    plan: Plan

    def before(self) -> None:
        """Log the starting model's figures, so that a run which is resumed has them too."""
        with _unless_it_fails("The metric is not measured before training"):
            if "eval" in self.plan.splits and (answerer := self.trainer.answerer()):
                questions, count = self._questions("eval", answerer)
                self._log(answerer.answers(questions[:count]), "eval", 0)

    def after(self) -> Findings:
        findings = Findings()
        with _unless_it_fails("No answers are shown"):
            if answerer := self.trainer.answerer():
                self._judge(answerer, findings)
                if "test" in self.plan.splits:
                    findings.lines += self._test_lines(answerer)
        with _unless_it_fails("The page ranks no training rows"):
            if findings.judged and answerer:
                room = min(room_for(answerer.task), _LONGEST_SAMPLE)
                findings.suspects = first_suspects(self.plan.splits["train"], answerer, self.trainer.row_losses, room)
        return findings

    def _questions(self, split: str, answerer: Answerer) -> tuple[list[Question], int]:
        """Return a split's questions, and how many of them the run has time for."""
        questions = questions_of(self.plan.splits[split], answerer.stops)
        return questions, len(questions) if self.trainer.judge.is_on else affordable(
            self.plan, answerer.task, questions
        )

    def _judge(self, answerer: Answerer, findings: Findings) -> None:
        trainer, task = self.trainer, answerer.task
        if "eval" in self.plan.splits:
            questions, count = self._questions("eval", answerer)
        else:
            questions, count = questions_of(self.plan.splits["train"], answerer.stops, LEAST_ANSWERS), 0
        if count:
            answers = answerer.answers(questions[:count])
        else:
            answers = answerer.answers(questions[:LEAST_ANSWERS], min(room_for(task, questions), _LONGEST_SAMPLE))
        if not answers:
            return
        findings.judged = judged = answer_figures(answers, task, trainer.judge.metric) | {"classes": task.classes}
        if count:
            self._log(answers, "eval", trainer.kept_step or trainer.state.global_step)
            starts = (entry for entry in trainer.state.log_history if entry["step"] == 0)
            before = {name.removeprefix("eval_"): value for entry in starts for name, value in entry.items()}
            where = _prompts(count, len(questions), "held-out" if self.plan.holds_out("eval") else "evaluation")
            findings.lines += task_verdict(judged, before, where, task.description)
        findings.lines += self._unlearned_classes(answers if count else [], answerer)

    def _test_lines(self, answerer: Answerer) -> Iterator[str]:
        questions, count = self._questions("test", answerer)
        if count:
            answers = answerer.answers(questions[:count])
            self._log(answers, "test", self.trainer.state.global_step)
            judged = answer_figures(answers, answerer.task, self.trainer.judge.metric)
            name = leading_name(judged["metrics"])
            figure = with_interval(name, judged["metrics"][name], judged["intervals"][name])
            yield f"{label_of(name)} on {_prompts(count, len(questions), 'test')}: {figure}."

    def _unlearned_classes(self, answers: Sequence[Answer], answerer: Answerer) -> Iterator[str]:
        """A rare class often has no held-out row, so ask some of its training rows."""
        judged = {name for answer in answers for name in (answer.expected, answer.prediction)}
        rows: dict[str, list[Question]] = {name: [] for name in answerer.task.classes if name not in judged}
        if not rows or not (training := with_only_answers_trained(self.plan.splits["train"])):
            return
        rows = dict(islice(reversed(rows.items()), _CLASSES_TRIED))  # the rarest
        for question in questions_in(training.examples(), answerer.stops):
            if len(own := rows.get(answerer.expected(question), [])) < _ROWS_OF_A_CLASS:
                own.append(question)
        predicted = {answer.prediction for answer in answerer.answers(list(chain(*rows.values())))}
        if missed := {name: len(own) for name, own in rows.items() if own and name not in predicted}:
            yield never_predicted(missed, "training")

    def _log(self, answers: list[Answer], prefix: str, step: int) -> None:
        """The figures join the loss of the same rows and step."""
        entries = (entry for entry in reversed(self.trainer.state.log_history) if entry["step"] == step)
        if entry := next((entry for entry in entries if f"{prefix}_loss" in entry), None):
            entry.update(self.trainer.judge.logs(answers, prefix))


def _prompts(count: int, total: int, which: str) -> str:
    return f"{count:,} {which} prompts" if count == total else f"{count:,} of the {total:,} {which} prompts"


@contextmanager
def _unless_it_fails(consequence: str) -> Iterator[None]:
    """A model may train and still fail to generate, and a run that is saved must not be reported as failed."""
    try:
        yield
    except Exception as error:
        cause = "that ran out of memory" if is_out_of_memory(error) else f"generating failed: {error}"
        warn(f"{consequence}, as {cause}. `trl-ext evaluate` tries with a fresh process.")
