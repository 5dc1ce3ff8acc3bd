"""The closing lines of a run that is saved: its verdict, a few answers, and what to do next."""

import shlex
from dataclasses import replace
from datetime import date

import numpy as np
from datasets import Dataset

from trl_ext.core import Hardware, Settings, context_length
from trl_ext.errors import warn
from trl_ext.evaluation import (
    Answer,
    answer_verdict,
    answers_to,
    drift_alarm,
    drift_verdict,
    earlier_verdict,
    loss_verdict,
    run_page,
)
from trl_ext.load import select_rows
from trl_ext.memory import is_out_of_memory, limit_of
from trl_ext.planning.plans import Plan
from trl_ext.replay import Drift
from trl_ext.report import printable
from trl_ext.runs import Run
from trl_ext.training import PlannedTrainer, SFTTrainer

_ANSWERS, _LONGEST_ANSWER = 8, 512


def log_test_loss(trainer: SFTTrainer, plan: Plan) -> None:
    """Score the test rows, once the result is chosen and saved. Every rank must call this."""
    if "test" in plan.splits and not any("test_loss" in entry for entry in trainer.state.log_history[-1:]):
        losses = trainer.losses_on(trainer.get_test_dataloader(plan.splits["test"].dataset), "test")
        trainer.state.log_history.append(losses | {"step": trainer.state.global_step})


def measured_drift(trainer: PlannedTrainer, run: Run) -> Drift | None:
    """Every rank must call this."""
    try:
        return trainer.drift(run)
    except Exception as error:  # the run is saved, and must not be reported as failed for this
        warn(f"Drift is not measured, as that failed: {error} `trl-ext evaluate` tries with a fresh process.")
        return None


def show_verdict(trainer: SFTTrainer, plan: Plan, run: Run, drift: Drift | None, setup: list[str]) -> None:
    history, is_held_out = trainer.state.log_history, plan.holds_out("eval")
    verdict = list(drift_alarm(drift, plan.config.replay_fraction))
    verdict += loss_verdict(history, is_held_out=is_held_out, best_step=trainer.kept_step)
    if tested := [entry["test_loss"] for entry in history if "test_loss" in entry]:
        which = "" if plan.holds_out("test") else ", which aren't held out from training"
        verdict.append(f"Loss on the test rows{which}: {tested[-1]:.4f}.")
    verdict += earlier_verdict(drift)
    if not (is_held_out or plan.holds_out("test")):
        verdict.append(
            "The model is untested on new prompts, and a loss on trained rows is no evidence. To test it, put new "
            f"prompts with their answers in a file, and run: {shlex.join(['trl-ext', 'evaluate', run.name, 'FILE'])}"
        )
    print("", *map(printable, verdict), sep="\n", flush=True)
    answers = _answers(trainer, plan, run)
    lines, drifted = list(answer_verdict(answers, is_held_out=is_held_out)), list(drift_verdict(drift))
    if plan.config.hold_out_by == "shared_answer" and not all(answer.is_right for answer in answers):
        lines.insert(1, "More wordings of each question would help. --eval_fraction 0 trains the held-out ones too.")
    summary, reports = verdict + lines[:1] + drifted[:1], trainer.data_reports.values()
    run.write_page(run_page(_subject(plan), summary, history, answers, drift, setup, reports))
    print(*lines, *([""] if drifted else []), *drifted, "", sep="\n")
    print(printable(f"Saved the model in {run}. {run.page} has the curves and the answers. Next:"))
    has_rows_to_evaluate = "eval" in plan.rows or plan.options.request.rows is None
    for command in ("chat", "evaluate", "export") if has_rows_to_evaluate else ("chat", "export"):
        print(" ", printable(shlex.join(["trl-ext", command, run.name])))


def _subject(plan: Plan) -> str:
    data = plan.options.data
    names = [entry.path for entry in data.mixture.datasets] or [data.name or "rows from Python"]
    return f"{plan.source.run}, tuned on {', '.join(names)}, on {date.today().isoformat()}"


def _answers(trainer: SFTTrainer, plan: Plan, run: Run) -> list[Answer]:
    """Let the model in memory answer some of the rows."""
    rows = plan.rows.get("eval", plan.rows["train"])
    if Hardware.of(trainer.accelerator).is_sharded or not isinstance(rows, Dataset):
        return []
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    settings = replace(Settings.from_args(plan.config).for_evaluation(False), context=context_length(model.config))
    some = np.sort(np.random.default_rng(0).permutation(len(rows))[: 8 * _ANSWERS])
    sizes = {"count": _ANSWERS, "batch_size": plan.config.eval_batch_size, "longest": _LONGEST_ANSWER}
    try:
        rows = rows if len(rows) == len(some) else select_rows(rows, some, keep_skipped=False)
        with trainer.accelerator.autocast():
            return answers_to(
                rows, model, trainer.processing_class, settings, run, **sizes, memory_limit=limit_of(plan.config)
            )
    except Exception as error:  # the run is saved, and must not be reported as failed for this
        cause = "that ran out of memory" if is_out_of_memory(error) else f"generating failed: {error}"
        warn(f"No answers are shown, as {cause}. `trl-ext evaluate` tries with a fresh process.")
        return []
