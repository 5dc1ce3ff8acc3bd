"""Read the answers that a run trains, to tell its task and to find those that break its form."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import cast

import numpy as np
import pyarrow as pa
from datasets import Dataset

from trl_ext.answering.questions import answers_in, questions_in, with_only_answers_trained
from trl_ext.core import read_batches, tokenizer_of
from trl_ext.errors import DataError
from trl_ext.load import origin_of, select_rows
from trl_ext.metrics import Kind, Task, add_classes, classes_among, faults_among, kind_of, may_be_classes
from trl_ext.prepare import Prepared
from trl_ext.render import Renderer

_SAMPLE = 2000  # rows, and answers of them
_LEAST_SHARE_OF_BRANCHES = 0.9  # Where more answers are spelled otherwise, as after reasoning, classes are generated.
_FAULTS_LISTED = 5
Tokens = tuple[int, ...]


@dataclass(eq=False)
class Survey:
    """All answers are read only if a sample shows that they may be classes, or to find faults."""

    prepared: Prepared

    def __post_init__(self) -> None:
        preparation = self.prepared.preparation
        self._tokenizer = tokenizer_of(preparation.processing_class)
        self._renderer = Renderer(preparation.processing_class, preparation.settings)
        stops = [*self.prepared.report.stop_tokens, *self._renderer.stops]
        self.stops = [id_ for stop in stops for id_ in self._tokenizer.encode(stop, add_special_tokens=False)[-1:]]

    def task(self, kind: Kind | None = None, parent: Task | None = None) -> Task | None:
        """Infer the task, or only what its given `kind` needs. Plain text has none.

        A few rows that are added to a classifier, which is the `parent`, leave it one, with all its classes.
        """
        if not (answers := self._sample):
            return None
        if parent and parent.classes and (kind == "classes" or (not kind and self._adds_to(parent.classes))):
            own = cast(Task, self.task("classes"))
            classes = dict((Counter(parent.classes) + Counter(own.classes)).most_common())
            branches = parent.branches | own.branches if parent.branches and own.branches else {}
            return replace(own, longest=max(own.longest, parent.longest), classes=classes, branches=branches)
        if kind == "classes" or (not kind and may_be_classes(self._counts(answers))):
            answers = self._all
        kind, longest = kind or kind_of(self._counts(answers), self.share_of_calls), max(map(len, answers))
        classes = classes_among(self._counts(answers)) if kind == "classes" else {}
        return Task(kind, longest, classes, self._branches(classes))

    def _adds_to(self, classes: dict[str, int]) -> bool:
        return may_be_classes(self._counts(self._sample)) and add_classes(self._counts(self._all), classes)

    @property
    def share_of_calls(self) -> float:
        form, answers = self._renderer.call_form(), self._sample
        calls = sum(count for tokens, count in answers.items() if form and form.call_in(self._decoded(tokens)))
        return calls / (answers.total() or 1)

    def require_one_form(self, task: Task, others: Iterable[Prepared] = ()) -> None:
        """Refuse a rare spelling of a class, or broken JSON, also among the held-out rows of `others`."""
        if task.kind not in ("classes", "json"):
            return
        surveys, counts = [self, *map(Survey, others)], Counter[str]()
        for survey in surveys:
            for tokens, count in survey._all.items():
                counts[self._text(tokens)] += count
        own = {answer.strip() for answer in counts}
        inherited = Counter({name: count for name, count in task.classes.items() if name not in own})
        faults = faults_among(counts + inherited, task.kind)
        if not (problems := {answer: problem for answer, problem in faults if answer in counts}):
            return
        found = (
            f"{question.row}: the answer {answer[:80]!r} {problems[answer]}."
            for survey in surveys
            if survey._whole
            for question in questions_in(survey._whole.examples(), self.stops)
            if (answer := self._text(question.reference)) in problems
        )
        lines, total = list(islice(found, _FAULTS_LISTED)), sum(counts[answer] for answer in problems)
        more = [f"{total - len(lines):,} more answers are alike."] if total > len(lines) else []
        fix = (
            'The model would learn that too. Correct the rows, or set on_bad_answers="keep" to train them as they are.'
        )
        raise DataError("\n".join([*lines, *more, fix]))

    @cached_property
    def _whole(self) -> Prepared | None:
        return with_only_answers_trained(self.prepared)

    @cached_property
    def _all(self) -> Counter[Tokens]:
        return self._answers_of(self._whole)

    @cached_property
    def _sample(self) -> Counter[Tokens]:
        rows = self.prepared.preparation.original
        if not isinstance(rows, Dataset) or len(rows) <= _SAMPLE:
            return self._all
        some = None if origin_of(rows).prepared else select_rows(rows, _some_of(len(rows)), keep_skipped=False)
        return self._answers_of(with_only_answers_trained(self.prepared, some), is_sampled=True)

    def _answers_of(self, prepared: Prepared | None, *, is_sampled: bool = False) -> Counter[Tokens]:
        if prepared is None:
            return Counter()
        rows = prepared.dataset
        tables: Iterable[pa.Table]
        if isinstance(rows, Dataset) and not prepared.preparation.settings.joins_examples:
            rows = rows.select(_some_of(len(rows)), keep_in_memory=True) if is_sampled else rows
            tables = read_batches(
                rows, [name for name in ("input_ids", "labels", "seq_lengths") if name in rows.features]
            )
        else:
            tables = (table for table, _ in prepared.examples())
        found = (answers_in(table, self.stops) for table in tables)
        answers = (tuple(ids[start:end].tolist()) for ids, spans in found for _, start, end in spans)
        return Counter(islice(answers, _SAMPLE if is_sampled else None))

    def _text(self, tokens: Iterable[int]) -> str:
        return self._renderer.answer_form.content(self._decoded(tokens))

    def _decoded(self, tokens: Iterable[int]) -> str:
        return self._tokenizer.decode(list(tokens)[:-1])

    def _counts(self, answers: Counter[Tokens]) -> Counter[str]:
        counts = Counter[str]()
        for tokens, count in answers.items():
            counts[self._text(tokens).strip()] += count
        return counts

    def _branches(self, classes: dict[str, int]) -> dict[str, list[int]]:
        """A stream may have classes that its first rows don't show."""
        if not (classes and isinstance(self.prepared.dataset, Dataset)):
            return {}
        usual = {self._text(tokens).strip(): tokens for tokens, _ in reversed(self._all.most_common())}
        if sum(self._all[usual[name]] for name in classes) < _LEAST_SHARE_OF_BRANCHES * self._all.total():
            return {}
        return {name: list(usual[name]) for name in classes}


def _some_of(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:_SAMPLE]
