"""The closing lines of a run that is saved: its verdict, a few answers, and what to do next."""

import shlex
from datetime import date

from trl_ext.errors import warn
from trl_ext.evaluation import (
    answer_verdict,
    drift_alarm,
    drift_verdict,
    earlier_verdict,
    loss_verdict,
    run_page,
)
from trl_ext.planning.examining import Findings
from trl_ext.planning.plans import Plan
from trl_ext.replay import Drift
from trl_ext.report import printable
from trl_ext.runs import Run
from trl_ext.training import PlannedTrainer, SFTTrainer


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


def show_verdict(
    trainer: SFTTrainer, plan: Plan, run: Run, findings: Findings, drift: Drift | None, setup: list[str]
) -> None:
    history, is_held_out = trainer.state.log_history, plan.holds_out("eval")
    verdict = [*findings.lines, *drift_alarm(drift, plan.config.replay_fraction)]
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
    judged, drifted = findings.judged, list(drift_verdict(drift))
    lines = list(answer_verdict(judged, is_held_out=is_held_out)) if judged else []
    has_wrong_facts = judged and not judged["classes"] and not all(answer["is_right"] for answer in judged["answers"])
    if plan.config.hold_out_by == "shared_answer" and has_wrong_facts:
        lines.insert(1, "More wordings of each question would help. --eval_fraction 0 trains the held-out ones too.")
    summary, reports = verdict + lines[:1] + drifted[:1], trainer.data_reports.values()
    run.write_page(run_page(_subject(plan), summary, history, judged, findings.suspects, drift, setup, reports))
    print("", *map(printable, verdict), *lines, *([""] if drifted else []), *drifted, "", sep="\n")
    print(printable(f"Saved the model in {run}. {run.page} has the curves and the answers. Next:"))
    has_rows_to_evaluate = "eval" in plan.rows or plan.options.request.rows is None
    for command in ("chat", "evaluate", "export") if has_rows_to_evaluate else ("chat", "export"):
        print(" ", printable(shlex.join(["trl-ext", command, run.name])))
    if findings.lines:
        print(" ", printable(shlex.join(["trl-ext", "predict", run.name, "FILE", "--output", "predictions.csv"])))


def _subject(plan: Plan) -> str:
    data = plan.options.data
    names = [entry.path for entry in data.mixture.datasets] or [data.name or "rows from Python"]
    return f"{plan.source.run}, tuned on {', '.join(names)}, on {date.today().isoformat()}"
