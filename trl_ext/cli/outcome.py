"""Whether a run worked: its loss before and after, and a few answers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from datasets import Dataset
from transformers import TrainerCallback

from trl_ext.core import AnyDataset, Row, Settings, context_length
from trl_ext.errors import warn
from trl_ext.evaluation import Answer, answer_lines, answers_to
from trl_ext.fold import is_out_of_memory
from trl_ext.load import select_rows
from trl_ext.train import SFTTrainer, is_sharded

_SAMPLED_TOKENS, _SAMPLED_ROWS = 4096, (4, 64)
_ANSWERS, _ANSWERS_PRINTED, _LONGEST_ANSWER = 8, 3, 512


class Outcome(TrainerCallback):
    """Scores the held-out rows, or else a sample of the training rows. Every rank must make each call."""

    def __init__(self, trainer: SFTTrainer, splits: dict[str, AnyDataset]) -> None:
        self.trainer, self.is_held_out = trainer, "eval" in splits
        self.rows, self.prefix = splits.get("eval", splits["train"]), "eval" if self.is_held_out else "sample"

    def on_train_begin(self, *_: object, **__: object) -> None:
        """The loss before training goes into the log, which a checkpoint keeps for a run that resumes."""
        if self.trainer.state.global_step == 0:
            self._note()

    def note_after(self) -> None:
        state = self.trainer.state
        if not self.is_held_out:
            self._note()
        elif not (state.best_model_checkpoint and self.trainer.args.load_best_model_at_end):
            self.trainer.evaluate()

    def _note(self) -> None:
        trainer, examples = self.trainer, self.trainer.train_dataset
        if self.is_held_out:
            loader = trainer.get_eval_dataloader()
        elif isinstance(examples, Dataset):
            count = _SAMPLED_TOKENS * len(examples) // max(trainer.data_reports["train"].tokens, 1)
            chosen = np.random.default_rng(0).permutation(len(examples))[: np.clip(count, *_SAMPLED_ROWS)]
            loader = trainer.get_test_dataloader(examples.select(chosen, keep_in_memory=True))
        else:
            return
        trainer.state.log_history.append(trainer.losses_on(loader, self.prefix) | {"step": trainer.state.global_step})

    def verdict(self) -> Iterator[str]:
        state, key = self.trainer.state, f"{self.prefix}_loss"
        where = "on the held-out rows" if self.is_held_out else "on rows that it was trained on"
        if not any(key in entry and entry["step"] == 0 for entry in state.log_history):
            key, where = "loss", "of the first and the last batches"
        logs: list[Row] = [entry for entry in state.log_history if key in entry]
        if not logs:
            return
        is_best = key == "eval_loss" and self.trainer.args.load_best_model_at_end
        last = next((entry for entry in logs if is_best and entry["step"] == state.best_global_step), logs[-1])
        before, after = logs[0][key], last[key]
        if not after < 0.99 * before:
            fix = (
                "Try fewer epochs or a lower learning_rate."
                if after > before
                else "Try a higher learning_rate, or more epochs."
            )
            yield f"The model got no better. {fix}"
        kept = f", at step {last['step']:,} of {state.global_step:,}, which is kept" if last is not logs[-1] else ""
        yield f"Loss {where}: {before:.4f} before, {after:.4f} after{kept}."

    def answers(self) -> list[Answer]:
        """Let the model in memory answer some of the rows. Only the main process needs to call this."""
        trainer, rows = self.trainer, self.rows
        if is_sharded(trainer) or not isinstance(rows, Dataset):
            return []
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        settings = replace(Settings.from_args(trainer.args).for_evaluation(False), context=context_length(model.config))
        some = np.sort(np.random.default_rng(0).permutation(len(rows))[: 8 * _ANSWERS])
        try:
            with trainer.accelerator.autocast():
                return answers_to(
                    rows if len(rows) == len(some) else select_rows(rows, some, keep_skipped=False),
                    model,
                    trainer.processing_class,
                    settings,
                    trainer.args.output_dir,
                    count=_ANSWERS,
                    batch_size=trainer.args.eval_batch_size,
                    longest=_LONGEST_ANSWER,
                )
        except Exception as error:  # the run is saved, and must not be reported as failed for this
            cause = "that ran out of memory" if is_out_of_memory(error) else f"generating failed: {error}"
            warn(f"No answers are shown, as {cause}. `trl-ext evaluate` tries with a fresh process.")
            return []

    def answer_lines(self, answers: list[Answer]) -> Iterator[str]:
        if answers:
            where = "held-out" if self.is_held_out else "trained"
            right = sum(answer.is_right for answer in answers)
            yield f"{right} of {len(answers)} answers to {where} prompts equal the reference."
            yield from answer_lines([[answer._asdict() for answer in answers]], _ANSWERS_PRINTED)
