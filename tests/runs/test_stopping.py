"""A run that is stopped, in any way and at any point, ends as the unbroken one does."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import namedtuple
from contextlib import redirect_stdout
from pathlib import Path

import forked
import pytest
import torch
from helpers import dataset, numbered_chats, write_jsonl
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from saved_runs import SAVING, build, lora, save_base, tune
from transformers import EarlyStoppingCallback, TrainerCallback

from trl_ext import Run, SFTTrainer
from trl_ext.cli import main
from trl_ext.errors import DataWarning, Interrupted, ModelError
from trl_ext.planning import running

TIMES = ("runtime", "per_second")
RUN = {"max_steps": 8, "learning_rate": 0.3, "logging_steps": 3, "source_column": "source", "warmup_steps": 1}
BEST = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2, **SAVING}
EARLY_BEST = BEST | {"greater_is_better": True}  # the loss falls, so the best step is not the last
SCHEDULES = {
    "steps": EARLY_BEST | {"save_total_limit": 2},
    "one kept": BEST | {"save_total_limit": 1, "eval_on_start": True},
    "rare saves": BEST | {"eval_steps": 1, "save_steps": 4, "checkpoint_minutes": 0},
    "epochs": BEST | dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch"),
    "mixed": {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 3},
    "best": BEST | {"save_strategy": "best"},
    "weights only": EARLY_BEST | {"save_only_model": True, "checkpoint_minutes": 0},
    # torch takes seconds to end these workers, so only one example has them.
    "workers": BEST | {"dataloader_num_workers": 1, "dataloader_persistent_workers": True},
    "no saves": {"eval_strategy": "steps", "eval_steps": 3},
    "early stopping": EARLY_BEST | {"eval_steps": 1, "save_steps": 1},
}
EVENTS = ("on_pre_optimizer_step", "on_log", "on_prediction_step", "on_evaluate", "on_save", "on_epoch_end")
Stop = namedtuple("Stop", "number event step reach", defaults=["this process"])
REACHES = ("this process", "the reader of the output too", "every process")


class Stopping(TrainerCallback):
    """Sends the signal at the first such event from that step on, or else when training ends."""

    def __init__(self, stop):
        self.stop = stop
        for event in (stop.event, "on_train_end"):
            setattr(self, event, self.send)

    def send(self, args, state, control, **_):
        if self.stop and (state.global_step >= self.stop.step or control.should_training_stop):
            (number, *_, reach), self.stop = self.stop, None
            if reach == "the reader of the output too":
                reader, writer = os.pipe()
                os.close(reader)
                os.dup2(writer, sys.stdout.fileno())
            if reach == "every process" and (workers := multiprocessing.active_children()):
                os.system(f"kill -{number} {' '.join(str(worker.pid) for worker in workers)}")
            os.kill(os.getpid(), number)
            print("A progress line.", flush=True)


def scheduled(base, schedule, folder, *callbacks):
    rows = [row | {"source": "ab"[n % 2]} for n, row in enumerate(numbered_chats(10))]
    patience = [EarlyStoppingCallback(2)] * (schedule == "early stopping")
    given = {"eval_dataset": dataset(rows[6:]), "callbacks": [*patience, *callbacks]}
    options = RUN | SCHEDULES[schedule] | {"output_dir": str(folder), "per_device_eval_batch_size": 2}
    return build(base, lora(lora_dropout=0.2), rows[:6], given, **options)


def outcome(trainer, output):
    state, run = trainer.state, Run(trainer.args.output_dir)
    return {
        "weights": {name: w.tolist() for name, w in trainer.model.named_parameters() if w.requires_grad},
        "best": (state.best_model_checkpoint and Path(state.best_model_checkpoint).name, state.best_metric),
        "log": [{key: value for key, value in entry.items() if not key.endswith(TIMES)} for entry in state.log_history],
        "checkpoints": [each.step for each in run.checkpoints if not each.is_timed],
        "output": output[:2],
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder, known = tmp_path_factory.mktemp("unbroken"), {}
    base = save_base(folder=str(folder / "base"))

    def of(schedule):
        if schedule not in known:
            trainer = scheduled(base, schedule, folder / schedule)
            known[schedule] = outcome(trainer, trainer.train())
        return base, known[schedule]

    return of


def train_until(stop, trainer):
    resume = bool(Run(trainer.args.output_dir).checkpoint_to_resume())
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == (-stop.number if stop.number == signal.SIGKILL else stop.number)
        return
    try:
        with open(os.devnull, "w") as output, redirect_stdout(output):
            trainer.train(resume)
    except Interrupted as stopped:
        os._exit(stopped.signal)
    finally:
        os._exit(1)


stops = st.builds(
    Stop,
    st.sampled_from([signal.SIGTERM, signal.SIGINT, signal.SIGKILL]),
    st.sampled_from(EVENTS),
    st.integers(0, 8),
    st.sampled_from(REACHES),
)


@pytest.mark.xdist_group("stopping")
@settings(max_examples=int(os.environ.get("STOPS", 8)), phases=[Phase.explicit, Phase.generate])
@given(
    st.sampled_from([name for name in SCHEDULES if name != "workers"]),
    st.lists(stops, min_size=1, max_size=2),
    st.booleans(),
)
@example("steps", [Stop(signal.SIGTERM, "on_pre_optimizer_step", 1)], True)
@example("epochs", [Stop(signal.SIGINT, "on_prediction_step", 3, "the reader of the output too")], False)
@example("workers", [Stop(signal.SIGTERM, "on_epoch_end", 3, "every process")], False)
@example("mixed", [Stop(signal.SIGKILL, "on_epoch_end", 3)], False)
@example("rare saves", [Stop(signal.SIGTERM, "on_pre_optimizer_step", 7)], False)
@example("weights only", [Stop(signal.SIGTERM, "on_save", 4)], False)
@example("early stopping", [Stop(signal.SIGTERM, "on_evaluate", 4), Stop(signal.SIGKILL, "on_train_end", 8)], False)
def test_a_stopped_run_ends_with_the_unbroken_runs_weights_best_checkpoint_and_log(unbroken, schedule, stops, moves):
    base, expected = unbroken(schedule)
    folder = Path(tempfile.mkdtemp(dir="."))
    for stop in stops:
        train_until(stop, scheduled(base, schedule, folder, Stopping(stop)))
        last = Run(folder).checkpoint_to_resume()
        if stop.number != signal.SIGKILL:
            assert last.has_optimizer_state
        elif last and not last.has_optimizer_state:  # the command then starts anew too
            shutil.rmtree(folder)
    if moves and folder.exists():
        folder = folder.rename(f"{folder}-moved")
    trainer = scheduled(base, schedule, folder)
    assert outcome(trainer, trainer.train(bool(Run(folder).checkpoint_to_resume()))) == expected


@pytest.mark.xdist_group("stopping")
def test_the_schedules_have_a_best_step_to_miss_and_a_patience_to_lose(unbroken):
    assert unbroken("steps")[1]["best"][0] != "checkpoint-8"
    assert unbroken("early stopping")[1]["output"][0] < 8


def sigterm(event="on_pre_optimizer_step", step=1):
    return {"callbacks": [Stopping(Stop(signal.SIGTERM, event, step))]}


def test_a_signal_cuts_an_evaluation_short():
    trainer = scheduled(save_base(), "steps", "out", *sigterm("on_prediction_step", 2)["callbacks"])
    with pytest.raises(Interrupted, match="at step 2 of 8"):
        trainer.train()
    assert not [entry for entry in trainer.state.log_history if "eval_loss" in entry]


def test_the_programs_own_handler_is_called_once_the_checkpoint_is_saved():
    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, _: seen.append((number, Run("out/checkpoint-2").is_complete)))
    try:
        with pytest.raises(Interrupted):
            tune(save_base(), given=sigterm())
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [(signal.SIGTERM, True)]


def test_sigterm_ends_a_child_that_a_callback_forked():
    class Forking(TrainerCallback):
        def on_step_end(self, *_, **__):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[5])
            child.start()
            child.terminate()  # as `Pool` does on leaving its block
            child.join()
            assert child.exitcode == -signal.SIGTERM

    assert tune(save_base(), given={"callbacks": [Forking()]}).state.global_step == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only there can a worker tell who signals it")
def test_a_loaders_worker_outlives_a_signal_from_anyone_but_its_parent():
    workers = []

    class LikeSlurm(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 1:
                workers.extend(multiprocessing.active_children())
                os.system(f"kill -TERM {' '.join(str(worker.pid) for worker in workers)} {os.getpid()}; sleep 0.3")
                assert all(worker.is_alive() for worker in workers)

    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    trainer = build(save_base(), given={"callbacks": [LikeSlurm()]}, **options)
    with pytest.raises(Interrupted, match="at step 2 of 4"):
        trainer.train()
    (worker,) = workers
    worker.terminate()
    worker.join(10)
    assert worker.exitcode == 0


UNDER_TEE = """
import os, signal, sys
from trl_ext import SFTTrainer
from trl_ext.cli import main
step = SFTTrainer.training_step
def losing_the_reader(self, *args):
    if self.state.global_step == 1:
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1), os.dup2(writer, 2)
        os.kill(os.getpid(), signal.SIGINT)
    return step(self, *args)
SFTTrainer.training_step = losing_the_reader
sys.exit(main(sys.argv[1:]))
"""


def test_ctrl_c_saves_though_it_ended_the_reader_of_the_output():
    assert forked.python("-c", UNDER_TEE, *command("--logging_steps=1"), check=False).returncode == 130
    assert Run("out/checkpoint-2").is_complete


def command(*more, model="base", output_dir="out"):
    if not Path("data").exists():
        save_base()
        Path("data").mkdir()
        write_jsonl("data/rows.jsonl", numbered_chats(12))
    flags = "--dataset_name=data --max_steps=6 --per_device_train_batch_size=2 --use_peft --lora_dropout=0.2"
    flags += " --learning_rate=0.3 --eval_fraction=0.25 --eval_strategy=steps --eval_steps=2 --save_steps=2"
    return ["train", f"--model_name_or_path={model}", f"--output_dir={output_dir}", *flags.split(), *more]


@pytest.fixture
def steps(monkeypatch):
    """The steps that were trained. Setting `stop_at` sends SIGTERM in that one."""

    class Steps(list):
        stop_at = None

    taken, step = Steps(), SFTTrainer.training_step

    def counting(self, *args):
        taken.append(self.state.global_step + 1)
        if taken[-1] == taken.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, *args)

    monkeypatch.setattr(SFTTrainer, "training_step", counting)
    return taken


def result(folder):
    log = [{key: value for key, value in entry.items() if not key.endswith(TIMES)} for entry in Run(folder).log_history]
    return {name: each.tolist() for name, each in load_file(f"{folder}/adapter_model.safetensors").items()}, log


def closing_line(capsys):
    return next(line for line in capsys.readouterr().out.splitlines() if line.startswith("Loss on"))


def test_the_same_run_under_other_spellings_and_neutral_options_resumes(steps, capsys):
    best = "--load_best_model_at_end"
    assert main(command(best, output_dir="whole")) == 0
    line = closing_line(capsys)
    steps.clear()
    reruns = [
        command(best),
        command(best, "--dataset_name=./data/", "--dataloader_num_workers=1", model="base/", output_dir="out/"),
        ["train", "--config=out/trl_ext_config.yaml"],
        command(best, "--memory_limit=1000GiB", "--save_total_limit=1"),
    ]
    for steps.stop_at, rerun in enumerate(reruns, 1):
        assert main(rerun) == 143
    Path("out").rename("moved")
    Path("base").rename("moved-base")
    assert main(command(best, model="moved-base", output_dir="moved")) == 0
    assert steps == [1, 2, 3, 4, 5, 6] and result("moved") == result("whole") and closing_line(capsys) == line


def test_a_moved_runs_recipe_resumes_it_from_another_directory(steps, monkeypatch):
    steps.stop_at = 4
    assert main(command()) == 143
    Path("out").rename("moved")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert main(["train", "--config=../moved/trl_ext_config.yaml"]) == 0
    assert steps == [1, 2, 3, 4, 5, 6] and not Run("../moved").is_unfinished and not os.listdir()


def test_a_run_with_other_held_out_rows_is_another_and_says_so(steps, capsys):
    flags, steps.stop_at = [*command("--eval_fraction=0"), "--eval_dataset_name=held.jsonl"], 1
    for count in (14, 15):
        write_jsonl("held.jsonl", numbered_chats(count)[12:])
        assert main(flags) == 143
    assert steps == [1, 1] and "is not resumed, as the held-out rows changed" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--save_strategy=no", "--load_best_model_at_end"])
def test_a_run_that_was_stopped_in_its_closing_answers_is_only_closed(option, steps, monkeypatch, capsys):
    def interrupted(*_):
        raise KeyboardInterrupt

    assert main(command(option, "--save_total_limit=1", output_dir="whole")) == 0
    line = closing_line(capsys)
    with monkeypatch.context() as patch:
        patch.setattr(running, "show_verdict", interrupted)
        assert main(command(option, "--save_total_limit=1")) == 130
    steps.clear()
    assert main(command(option, "--save_total_limit=1")) == 0
    assert not steps and result("out") == result("whole") and closing_line(capsys) == line
    assert sorted(os.listdir("out")) == sorted(os.listdir("whole"))


def test_without_its_best_checkpoint_a_run_reports_the_weights_that_it_keeps(steps, capsys):
    flags, steps.stop_at = command("--load_best_model_at_end", "--greater_is_better=true"), 5
    assert main(flags) == 143
    best = Run(Run("out/checkpoint-5").trainer_state["best_model_checkpoint"])
    shutil.rmtree(best)
    assert main(flags) == 0
    said = capsys.readouterr()
    assert f"at step {best.step}, whose checkpoint is gone or was never saved. The weights of step 6 are" in said.err
    assert main(["evaluate", "out", "--samples=0", "--json"]) == 0
    assert f"{json.loads(capsys.readouterr().out)['eval_loss']:.4f} after." in said.out


def test_a_checkpoint_that_lacks_a_ranks_state_is_skipped():
    tune(save_base(), **SAVING)
    last = Run("out/checkpoint-4")
    (last.folder / "rng_state_1.pth").touch()
    last.write_position({})
    assert Run("out").last_checkpoint().step == 4
    (last.folder / "rng_state_1.pth").unlink()
    with pytest.warns(DataWarning, match="Skipping out/checkpoint-4"):
        assert Run("out").last_checkpoint().step == 2


def test_a_callback_may_save_the_model_into_a_checkpoint():
    class Saving(TrainerCallback):
        def on_save(self, args, state, control, **_):
            trainer.save_model(f"out/checkpoint-{state.global_step}")

    whole = tune(save_base(), output_dir="whole", **SAVING)
    trainer = build(given={"callbacks": [Saving()]}, **SAVING)
    trainer.train()
    assert sorted(os.listdir("out/checkpoint-2")) == sorted(os.listdir("whole/checkpoint-2"))
    resumed = tune(resume="out/checkpoint-2", output_dir="resumed")
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_what_a_callback_saved_is_neither_the_best_nor_the_clocks():
    class Saving(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            if state.global_step % 2 == 0:
                trainer.save_model(f"out/checkpoint-{state.global_step}")

        on_step_end = on_train_begin

    trainer = build(save_base(), given={"callbacks": [Saving()]}, save_strategy="steps", checkpoint_minutes=0)
    trainer.train()
    assert [each.step for each in Run("out").checkpoints] == [0, 2, 4] and not trainer.state.best_model_checkpoint


def test_the_stopped_trainer_itself_resumes_with_its_noise_and_a_scripts_own_train_loss():
    class Logging(TrainerCallback):
        def on_step_end(self, *_, **__):
            trainer.log({"train_loss": 5.0})

    whole = tune(save_base(), neftune_noise_alpha=5, output_dir="whole")
    trainer = build(given={"callbacks": [Logging(), *sigterm()["callbacks"]]}, neftune_noise_alpha=5)
    with pytest.raises(Interrupted):
        trainer.train()
    trainer.train(True)
    torch.testing.assert_close(trainer.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    assert [entry["train_loss"] for entry in trainer.state.log_history[:-1]] == [5.0] * 4


def test_a_retry_with_a_smaller_batch_saves_its_own_checkpoints():
    class Failing(TrainerCallback):
        has_failed = False

        def on_step_end(self, args, state, control, **_):
            if state.global_step == 3 and not self.has_failed:
                self.has_failed = True
                raise RuntimeError("CUDA out of memory.")

    tune(save_base(), given={"callbacks": [Failing()]}, auto_find_batch_size=True, **SAVING)
    assert [each.step for each in Run("out").checkpoints if each.is_complete] == [2, 4]


def test_the_clock_skips_a_checkpoint_that_would_fill_the_disk(monkeypatch):
    usage, size = shutil.disk_usage("."), Path(save_base(), "model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=3 * size))
    with pytest.warns(DataWarning, match="no room for the checkpoint of checkpoint_minutes"):
        tune(save_strategy="steps", save_only_model=True, checkpoint_minutes=0)
    assert [each.step for each in Run("out").checkpoints] == [4]


def test_a_checkpoint_without_the_optimizer_does_not_replace_the_one_that_was_resumed():
    with pytest.raises(Interrupted):
        tune(save_base(), given=sigterm(step=0), save_only_model=True, **SAVING)
    tune(resume=True, save_only_model=True, **SAVING)
    assert [(each.step, each.has_optimizer_state) for each in Run("out").checkpoints] == [
        (1, True),
        (2, False),
        (4, False),
    ]


def test_a_failed_upload_costs_no_step(steps, monkeypatch):
    def refusing(*_, **__):
        raise OSError("The Hub refused it.")

    monkeypatch.setattr(SFTTrainer, "init_hf_repo", lambda *_, **__: None)
    monkeypatch.setattr(SFTTrainer, "push_to_hub", refusing)
    assert [main(command("--push_to_hub", "--save_strategy=no")) for _ in range(2)] == [1, 1]
    assert steps == [1, 2, 3, 4, 5, 6]


def test_resuming_past_the_last_step_says_that_nothing_is_left():
    loss = build(save_base(), **SAVING).train().training_loss
    with pytest.warns(DataWarning, match="Nothing is left to train: out/checkpoint-4 is at step 4"):
        assert build(max_steps=3, **SAVING).train(True)[:2] == (4, loss)


@pytest.mark.parametrize("options", [{}, {"save_total_limit": 1}, {"save_only_model": True}], ids=str)
def test_the_check_of_disk_space_counts_what_the_run_then_writes(options, monkeypatch):
    """The oracle is the most that the run's weights and optimizer states take at any save."""
    sizes, replace = [], Run.prune

    def measure(*_, **__):
        files = [*Path("whole").rglob("*.safetensors"), *Path("whole").rglob("optimizer.pt")]
        sizes.append(sum(file.stat().st_size for file in files))

    with monkeypatch.context() as patch:
        patch.setattr(Run, "prune", lambda *args, **more: (measure(), replace(*args, **more)))
        tune(save_base(), output_dir="whole", **SAVING | options)
    measure()
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=int(0.85 * max(sizes))))
    with pytest.raises(ModelError, match="The run needs .* of disk.*A checkpoint takes"):
        tune(**SAVING | options)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=max(sizes)))
    tune(**SAVING | options)


@pytest.mark.parametrize("warmup_steps", [0.03, 10])
def test_a_single_step_is_taken_without_its_warm_up(warmup_steps):
    expected = tune(save_base(), max_steps=1, output_dir="plain")
    with pytest.warns(DataWarning, match="warm-up is shortened to 0 steps"):
        found = tune(max_steps=1, warmup_steps=warmup_steps)
    torch.testing.assert_close(found.model.state_dict(), expected.model.state_dict(), rtol=0, atol=0)
    assert found.args.warmup_steps == warmup_steps
