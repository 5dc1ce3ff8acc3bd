"""The starting model writes questions and answers them. That needs no data, and is cached for each model.

It writes a question when its chat template is cut off where the user's text would begin, as in Magpie (arXiv
2406.08464). It does so under its default system prompt, as under the run's it would write the task's own questions.
"""

import re
from contextlib import suppress
from functools import cached_property

import datasets
import torch
from safetensors import SafetensorError
from tqdm.auto import tqdm

from trl_ext.answering import Draws
from trl_ext.core import added_special_ids, digest, from_every_rank, in_the_cache, is_main_process, write_bytes
from trl_ext.model import Capacity, Trial, all_stop_ids
from trl_ext.replay.forms import ChatForm, ChatForms
from trl_ext.replay.predictor import Predictor
from trl_ext.replay.samples import Passage, Pools, Sample

_METHOD = 1  # Increment when the same model would give other samples.
_QUESTION_TOKENS = 20
# A model drifts most in an answer's first tokens, so half the answers are short. If all were, it would stray later.
_SHORT_ANSWER_TOKENS, _LONG_ANSWER_TOKENS = 8, 40
_BLOCK, _MOST_BLOCKS = 64, 12  # in questions that are begun
_UNREPLAYED = 16
_FIRST_TEMPERATURES = (4.0, 1.5)  # At 1, most questions open with the same two words.
_TOKENS_OF_A_FORM = 8192  # in a block's prompts, which bounds the work under a long system prompt
_OPENING_TOKENS = 4  # of plain text, which stand for its question
_WHOLE_SENTENCES = re.compile(r".*[.?!。？！]", re.DOTALL)


def longest_sample(forms: ChatForms) -> int:
    return max((form.length for form in forms.forms), default=2) + _QUESTION_TOKENS + _LONG_ANSWER_TOKENS


class Writer:
    """Samples come in blocks, each with a seed of its own, so a short run takes the first of a long run's samples.

    Every rank must make each call.
    """

    def __init__(self, predictor: Predictor, forms: ChatForms) -> None:
        self.predictor, self.forms, self.tokenizer = predictor, forms, predictor.tokenizer
        self._positions = Capacity(predictor.model).positions or torch.inf

    def unreplayed(self) -> list[Sample]:
        """Return samples to measure drift on. Their answers are greedy, to be shown beside the tuned model's."""
        return self._first_block

    @cached_property
    def _first_block(self) -> list[Sample]:
        return self._cached(0)

    def own(self, count: int) -> list[Sample]:
        """Return `count` samples to replay, or fewer if the model keeps repeating its questions."""
        samples: dict[tuple[int, ...], Sample] = {}
        taken = {_text_of(sample) for sample in self.unreplayed()} if count else set()
        with tqdm(desc="Writing samples to replay", total=count, delay=1, disable=not is_main_process()) as bar:
            for block in range(1, 1 + _MOST_BLOCKS):
                if len(samples) >= count:
                    break
                samples |= {_text_of(sample): sample for sample in self._cached(block) if _text_of(sample) not in taken}
                bar.update(min(len(samples), count) - bar.n)
        return list(samples.values())[:count]

    def _cached(self, block: int) -> list[Sample]:
        file, found = in_the_cache(f"samples-{self._key}-{block}"), None
        uses_cache = datasets.is_caching_enabled() and is_main_process()
        if uses_cache:
            with suppress(OSError, SafetensorError):
                found = Pools.from_bytes(file.read_bytes()).own
        if (samples := from_every_rank(found)[0]) is None:
            samples = self._chats(block) or self._plain_texts(block)
            if uses_cache:
                with suppress(OSError):  # they are then written again the next time
                    write_bytes(file, Pools(own=samples).to_bytes())
        return samples

    @cached_property
    def _key(self) -> str:
        """A model is known by its logits, so an adapter that is still untrained makes no difference."""
        predictor, model = self.predictor, self.predictor.model
        logits = Trial.of(model, self.tokenizer).run(model, predictor.wrapper, predictor.device)
        with predictor.autocast():
            device = predictor.device.type
            precision = [model.dtype, torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)]
        forms = [form.encode("\n".join(form.around_the_question)) for form in self.forms.forms]
        return digest([_METHOD, logits.to_dict(), precision, forms, self._stops, len(self.tokenizer)])

    @cached_property
    def _stops(self) -> list[int]:
        return all_stop_ids(self.forms.stops, self.predictor.model, self.tokenizer)

    @cached_property
    def _can_chat(self) -> bool:
        """A base model may have a template that it never learned. It then doesn't expect an answer to end."""
        if not self.forms.stops or longest_sample(self.forms) > self._positions:
            return False
        form, stop = self.forms.forms[-1], self.tokenizer.convert_tokens_to_ids(self.forms.stops[0])
        ids = form.encode(form.render("Reply with only the word yes.", "Yes."))
        if stop not in ids[1:]:
            return False
        end = len(ids) - 1 - ids[::-1].index(stop)
        [sample] = self.predictor.samples_of([Passage(torch.tensor(ids[: end + 1]), torch.tensor([end]))])
        return stop in sample.likeliest[0, :5]

    def _chats(self, block: int) -> list[Sample]:
        if not (self._can_chat and (questions := self._questions(block))):
            return []
        prompts = [form.encode(form.render(question)) for question, form in self._dealt(questions, block)]
        answers = self.predictor.write(
            prompts, self._stops, _draws_of_answers(block, len(prompts), _LONG_ANSWER_TOKENS)
        )
        if block:  # in pairs, as the forms alternate too
            answers = [answer[:_SHORT_ANSWER_TOKENS] if at % 4 < 2 else answer for at, answer in enumerate(answers)]
        passages = list(map(_passage, prompts, answers))
        texts = [self.tokenizer.encode(question, add_special_tokens=False) for question in questions]
        return self.predictor.samples_of(passages, texts[: len(passages)])

    def _dealt(self, questions: list[str], block: int) -> list[tuple[str, ChatForm]]:
        """Ask the questions in each form in turn. Drift is measured in the run's form alone."""
        served, default = self.forms.forms[0], self.forms.forms[-1]
        most = max(_TOKENS_OF_A_FORM // served.length, 2)
        if not block or served is default:
            return [(question, served) for question in questions[: most if block else min(most, _UNREPLAYED)]]
        return [(question, default if at % 2 or at >= 2 * most else served) for at, question in enumerate(questions)]

    def _questions(self, block: int) -> list[str]:
        form = self.forms.forms[-1]
        before, after = form.around_the_question
        count = _BLOCK if block else 2 * _UNREPLAYED  # about half of them end in time
        ends = {*self._stops, *self.tokenizer.added_tokens_decoder}
        draws = Draws(_uniforms(2 * block, count, _QUESTION_TOKENS), _FIRST_TEMPERATURES)
        questions = []
        for tokens in self.predictor.write([form.encode(before.rstrip(" "))] * count, ends, draws):
            text = self.tokenizer.decode([token for token in tokens if token not in ends])
            text, has_ended, _ = text.partition(after.strip()) if after.strip() else (text, "", "")
            if not (has_ended or tokens[-1] in ends):
                text = "".join(_WHOLE_SENTENCES.findall(text))
            # Text may take more tokens once it is encoded again, and in its template.
            if 0 < len(form.encode(text.strip())) <= _QUESTION_TOKENS - 2:
                questions.append(text.strip())
        return list(dict.fromkeys(questions))

    def _plain_texts(self, block: int) -> list[Sample]:
        tokenizer, count = self.tokenizer, _BLOCK if block else _UNREPLAYED
        start = added_special_ids(tokenizer)[0][:1] or tokenizer.encode(tokenizer.bos_token or "\n")[:1]
        draws = Draws(_uniforms(2 * block, count, _OPENING_TOKENS), _FIRST_TEMPERATURES)
        openings = self.predictor.write([start] * count, (), draws)
        prompts = [start + opening for opening in openings]
        room = int(min(_LONG_ANSWER_TOKENS, self._positions - len(prompts[0])))
        texts = self.predictor.write(prompts, self._stops, _draws_of_answers(block, count, room))
        return self.predictor.samples_of(list(map(_passage, prompts, texts)), openings)


def _uniforms(seed: int, rows: int, tokens: int) -> torch.Tensor:
    return torch.rand(rows, tokens, generator=torch.Generator().manual_seed(seed))


def _draws_of_answers(block: int, rows: int, tokens: int) -> Draws:
    return Draws(_uniforms(2 * block + 1, rows, tokens) if block else torch.zeros(rows, tokens))


def _passage(prompt: list[int], answer: list[int]) -> Passage:
    return Passage(torch.tensor(prompt + answer), torch.arange(len(prompt), len(prompt) + len(answer)))


def _text_of(sample: Sample) -> tuple[int, ...]:
    return tuple(sample.question.tolist())
