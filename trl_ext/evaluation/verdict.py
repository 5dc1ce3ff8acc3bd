"""Say whether a run worked: its loss before and after, a few answers, and its drift on unrelated prompts."""

from collections.abc import Iterator

from trl_ext.core import Row
from trl_ext.evaluation.answers import Answer
from trl_ext.evaluation.views import answer_lines, labelled_lines, unrelated_parts
from trl_ext.replay import USUAL_FRACTION, Drift

_ANSWERS_PRINTED = 3
_MUCH_DRIFT = 0.3


def loss_verdict(history: list[Row], *, is_held_out: bool, best_step: int | None) -> Iterator[str]:
    """`best_step` is that of the checkpoint which became the result, if one did."""
    key, where = "sample_loss", "on rows that it was trained on"
    if any("eval_loss" in entry for entry in history):
        key = "eval_loss"
        where = "on the held-out rows" if is_held_out else "on evaluation rows that aren't held out from training"
    if not any(key in entry and entry["step"] == 0 for entry in history):
        key, where, best_step = "loss", "of the first and the last batches", None
    logs = [entry for entry in history if key in entry]
    if not logs:
        return
    last = next((entry for entry in logs if entry["step"] == best_step), logs[-1])
    before, after = logs[0][key], last[key]
    if after > before:
        yield "The model got no better. Try fewer epochs or a lower learning_rate."
    elif not after < 0.99 * before:
        yield "The model got no better. Try a higher learning_rate, or more epochs."
    kept = "" if last is logs[-1] else f", at step {last['step']:,} of {history[-1]['step']:,}, which is kept"
    yield f"Loss {where}: {before:.4f} before, {after:.4f} after{kept}."


def answer_verdict(answers: list[Answer], *, is_held_out: bool) -> Iterator[str]:
    if answers:
        right = sum(answer.is_right for answer in answers)
        kind = "held-out" if is_held_out else "trained"
        yield f"{right} of {len(answers)} answers to {kind} prompts equal the reference."
        yield from answer_lines([[answer._asdict() for answer in answers]], _ANSWERS_PRINTED)


def drift_alarm(drift: Drift | None, replay_fraction: float | None) -> Iterator[str]:
    if drift and not drift.per_token < _MUCH_DRIFT:
        fix = "a lower learning_rate, or more replay" if replay_fraction else f"--replay_fraction {USUAL_FRACTION}"
        yield (
            f"The model has changed much on unrelated prompts: its drift is {drift.per_token:.2f}. If the data isn't "
            f"meant for every prompt, train again with {fix}."
        )


def earlier_verdict(drift: Drift | None) -> Iterator[str]:
    if drift and drift.known:
        fix = "" if drift.kept == drift.known else " To keep more, add the earlier rows to the data."
        yield f"It still gives {drift.kept} of {drift.known} earlier answers that the starting model gave exactly.{fix}"


def drift_verdict(drift: Drift | None) -> Iterator[str]:
    if drift:
        yield (
            f"Drift from the starting model, on {drift.samples} unrelated prompts that weren't replayed: "
            f"{drift.per_token:.3f} (KL divergence per token; {_MUCH_DRIFT} or more is a large change)."
        )
        for example in drift.examples:
            yield from labelled_lines("an unrelated prompt, which the starting model wrote", unrelated_parts(example))
