"""What a model answers as its task needs: a text, or the likeliest of its classes."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tqdm.auto import tqdm

from trl_ext.answering.engine import Engine
from trl_ext.answering.generation import Prompt, Written
from trl_ext.answering.questions import Question
from trl_ext.core import is_main_process
from trl_ext.metrics import Answer, Task, is_right
from trl_ext.render import CallForm, Renderer


class Prediction(NamedTuple):
    text: str  # as the model wrote it
    generated: str  # without its reasoning and the template's own text
    stops: bool
    prediction: str  # the likeliest class if classes are scored, and otherwise `generated`
    confidence: float | None = None  # the probability that the model writes that class

    @property
    def cut_off(self) -> bool:
        """A class that was chosen is whole."""
        return not self.stops and self.confidence is None


def progress_bar(description: str, total: int | None = None) -> tqdm:
    """It shows only in a terminal or a notebook, and leaves no line in a run's log."""
    return tqdm(desc=description, total=total, delay=1, leave=False, disable=None if is_main_process() else True)


def room_for(task: Task, questions: Sequence[Question] = ()) -> int:
    """Return the most tokens for an answer: twice the longest that is known, and some more."""
    return 32 + 2 * max([task.longest, *(len(question.reference) for question in questions)])


@dataclass(eq=False)
class Answerer:
    """Answers greedily. Every rank must make each call."""

    engine: Engine
    renderer: Renderer
    stops: Collection[int]
    task: Task

    def predictions(self, prompts: Sequence[Prompt], room: int) -> Iterator[dict[int, Prediction]]:
        """Yield some at a time, by their prompts' numbers.

        A generated class with over half of the probability is the likeliest, so only other prompts score all classes.
        """
        for written in self.engine.write(prompts, self.stops, room):
            found = {number: self._prediction(each) for number, each in written.items()}
            if unsure := [number for number, each in found.items() if self.task.branches and each.confidence is None]:
                for number, (name, confidence) in zip(unsure, self._classes([prompts[n] for n in unsure]), strict=True):
                    found[number] = found[number]._replace(prediction=name, confidence=confidence)
            yield found

    def _classes(self, prompts: Sequence[Prompt]) -> list[tuple[str, float]]:
        """Return each prompt's likeliest class, with its probability."""
        names, found = list(self.task.branches), {}
        for some in self.engine.scores(prompts, [list(self.task.branches.values())] * len(prompts)):
            for number, scores in some.items():
                best = max(range(len(names)), key=scores.__getitem__)
                found[number] = names[best], math.exp(scores[best].log_prob)
        return [found[number] for number in range(len(prompts))]

    def answers(
        self,
        questions: Sequence[Question],
        max_new_tokens: int | None = None,
        after_a_batch: Callable[[], object] = lambda: None,
    ) -> list[Answer]:
        room = max_new_tokens or room_for(self.task, questions)
        found: dict[int, Prediction] = {}
        with progress_bar("Answering", len(questions)) as bar:
            for some in self.predictions([question.as_prompt for question in questions], room):
                found |= some
                bar.update(len(some))
                after_a_batch()
        return [self._judged(question, found[number], room) for number, question in enumerate(questions)]

    def _prediction(self, written: Written) -> Prediction:
        stops = written.tokens[-1] in self.stops
        text = self.engine.tokenizer.decode(written.tokens[: -1 if stops else None])
        generated, probability = self.renderer.answer_form.content(text).strip(), math.exp(written.log_prob)
        is_sure = stops and generated in self.task.branches and probability > 0.5
        return Prediction(text, generated, stops, generated, min(probability, 1.0) if is_sure else None)

    @cached_property
    def _calls(self) -> CallForm | None:
        return self.renderer.call_form()

    def expected(self, question: Question) -> str:
        return self.renderer.answer_form.content(self.engine.tokenizer.decode(question.reference[:-1])).strip()

    def _judged(self, question: Question, found: Prediction, room: int) -> Answer:
        tokenizer, calls = self.engine.tokenizer, self._calls
        reference, expected = tokenizer.decode(question.reference[:-1]), self.expected(question)
        wanted, made = (calls.call_in(text) if calls else None for text in (reference, found.text))
        answer = Answer(
            row=question.row,
            turn=question.turn,
            question=question.asked,
            prompt=question.prompt_as_text(tokenizer),
            prompt_tokens=len(question.prompt),
            room=room,
            reference=reference,
            expected=expected,
            **found._asdict(),
            expected_tool=wanted and wanted[0],
            tool=made and made[0],
            has_right_arguments=bool(calls and made and calls.split(found.text)[1] == calls.split(reference)[1]),
            is_exact=found.stops and found.generated == expected and made == wanted,
            is_right=False,
        )
        return answer._replace(is_right=is_right(answer, self.task.kind))
