"""Say whether a run worked: its metric and its loss before and after, a few answers, and its drift."""

from collections.abc import Iterator, Mapping

from trl_ext.core import Row
from trl_ext.evaluation.findings import class_alarms, label_of, leading_name, shown, with_interval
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


def task_verdict(result: Row, before: Mapping[str, float], where: str, description: str) -> Iterator[str]:
    """`before` has the starting model's figures on the same prompts, if it was asked."""
    metrics, lead = result["metrics"], leading_name(result["metrics"])
    after = with_interval(lead, metrics[lead], result["intervals"][lead])
    change = f"{shown(lead, before[lead])} before, {after} after" if lead in before else after
    yield f"{label_of(lead)} on {where}: {change}."
    others = {name: value for name, value in metrics.items() if "/" not in name and name != lead}
    if lead == "generated_accuracy":
        likeliest = shown("accuracy", others.pop("accuracy"))
        yield f"That is what a server gives. `trl-ext predict` takes the likeliest class, and gets {likeliest}."
    elif others.get("generated_accuracy") == metrics.get("accuracy"):
        others.pop("generated_accuracy", None)
    if others.get("stopped") == 1:
        del others["stopped"]
    listed = "".join(f" {label_of(name)}: {shown(name, value)}." for name, value in others.items())
    yield f"The answers are taken as {description}, and the brackets have a 95% confidence interval.{listed}"
    yield from class_alarms(result)


def answer_verdict(result: Row, *, is_held_out: bool) -> Iterator[str]:
    right, kind = sum(answer["is_right"] for answer in result["answers"]), "held-out" if is_held_out else "trained"
    yield f"{right} of {len(result['answers'])} answers to {kind} prompts equal the reference."
    yield from answer_lines([result], _ANSWERS_PRINTED)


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
