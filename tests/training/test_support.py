"""What takes our step is listed, checked against TRL's own loss, and the same for the trainer and the estimate."""

import json
import re

import forked
import pytest
import torch
import trl
from folds import assert_same_steps, model, run
from helpers import chat, numbered_chats, trainer, write_jsonl
from vocabularies import chatml_tokenizer, tiny_model

import trl_ext
from trl_ext import SFTTrainer
from trl_ext.cli import main
from trl_ext.memory import estimate, evaluating, forecast


@pytest.fixture
def newer_trl(monkeypatch):
    """Stands for a TRL whose loss is a quarter of the cross-entropy wherever `applies(trainer)`."""

    def install(applies):
        real = trl.SFTTrainer.compute_loss

        def compute_loss(self, *args, **kwargs):
            return real(self, *args, **kwargs) * (0.25 if applies(self) else 1)

        monkeypatch.setattr(trl.SFTTrainer, "compute_loss", compute_loss)

    return install


def with_loss_type(base, name):
    class Newer(base):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.args.loss_type = name  # today's constructor would refuse it

    return Newer


def test_a_loss_type_that_we_dont_know_takes_trls_step(newer_trl):
    newer_trl(lambda trainer: trainer.args.loss_type == "quarter")
    ours, stock = (run(with_loss_type(base, "quarter"), model()) for base in (SFTTrainer, trl.SFTTrainer))
    assert_same_steps(ours, stock)
    assert ours.losses[0] < 2 and not ours.warnings


def test_loss_weights_are_refused_beside_a_loss_type_that_we_dont_know():
    built = trainer([chat("Q", "A") | {"w": 2.0}, chat("R", "B") | {"w": 1.0}], weight_column="w")
    built.args.loss_type = "quarter"
    with pytest.raises(ValueError, match="loss weights, which loss_type='quarter' would ignore"):
        built.train()


def test_the_probe_finds_a_loss_that_changed_under_a_known_name(newer_trl):
    newer_trl(lambda trainer: trainer.model.training)
    ours, stock = (run(kind, model()) for kind in (SFTTrainer, trl.SFTTrainer))
    assert_same_steps(ours, stock)
    theirs, plain = map(
        float, re.search(r"it gives (\S+), and plain cross-entropy (\S+)\.$", ours.warnings[0]).groups()
    )
    assert theirs == pytest.approx(plain / 4, rel=1e-4)
    assert ours.logs[-1]["num_tokens"] == stock.logs[-1]["num_tokens"]  # the probe's tokens aren't counted


STEP_OFF = {
    "compiled": {"torch_compile": True, "torch_compile_backend": "eager"},
    "dft": {"loss_type": "dft"},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "neftune": {"neftune_noise_alpha": 5},
    "offloading": {"activation_offloading": True},
    "an optimizer that steps in the backward pass": {"optim": "lomo"},
    "no sharing": {"share_prefixes": False},
    "dense attention": {"per_document_attention": False},
    "eager": {"attn_implementation": "eager"},
    "a router's loss": {"model_name_or_path": "experts"},
    "dynamic rope": {"model_init_kwargs": json.dumps({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}})},
}  # fmt: skip


@pytest.mark.parametrize("name", ["on", *STEP_OFF])
def test_check_and_train_agree_on_a_batch_that_only_fits_if_it_is_split(name, model_folder, monkeypatch, capsys):
    """What else the process holds varies by more than this model takes, so it is set to nothing."""
    for module in (estimate, forecast):
        monkeypatch.setattr(module, "predicted_runtime", lambda *_: 0)
    for module in (estimate, evaluating):
        monkeypatch.setattr(module, "used_and_free", lambda _: (0, 1 << 40))
    if "steps in the backward" in name:  # whose library isn't installed, and which is never reached
        monkeypatch.setattr(
            trl.SFTTrainer, "get_optimizer_cls_and_kwargs", staticmethod(lambda *_: (torch.optim.SGD, {}))
        )
    monkeypatch.setattr("trl.trainer.sft_trainer.get_act_offloading_ctx_manager", lambda **_: None)  # it needs a GPU
    tok = chatml_tokenizer()
    tok.save_pretrained("experts"), tiny_model(tok, "qwen3_moe").save_pretrained("experts")
    options = {"model_name_or_path": model_folder, "dataset_name": write_jsonl("data.jsonl", numbered_chats(128))}
    options |= {"per_device_train_batch_size": 128, "max_steps": 1, "memory_limit": "8MiB", "output_dir": "out"}
    flags = [f"--{option}={value}" for option, value in (options | STEP_OFF.get(name, {})).items()]

    checked = main(["check", *flags, "--json"])
    memory = json.loads(capsys.readouterr().out)["memory"]
    trained, err = main(["train", *flags]), capsys.readouterr().err
    assert (checked, trained, memory["splits_batches"]) == ((0, 0, True) if name == "on" else (1, 1, False)), err
    if name != "on":
        tokens, needed = re.search(r"computes whole, has (\S+) tokens.*needs (\d+) MiB", err).groups()
        assert tokens == f"{memory['micro_batch_tokens']:,}"
        assert int(needed) == pytest.approx(memory["peak_bytes"] / 2**20, rel=0.15)


def test_the_estimate_knows_an_attention_back_end_that_the_weightless_model_replaces(model_folder):
    """Flex attention has no backward pass on a CPU, so this can't be trained here."""
    plan = trl_ext.plan(model_folder, numbered_chats(4), attn_implementation="flex_attention")
    assert not plan.memory.splits_batches


@pytest.mark.parametrize(
    "code", ["from trl_ext import SFTTrainer", "from trl_ext.cli import main; exit(main(['check', 'model', 'data']))"]
)
def test_an_import_that_a_library_has_moved_names_the_library_and_the_fix(code):
    moved = "import peft.tuners.lora.layer as layer; del layer.LoraVariant"
    done = forked.python("-c", f"{moved}; {code}", check=False)
    assert done.returncode == 1
    assert re.search(r"safely with peft \d.*LoraVariant.*constraints.txt", done.stderr.splitlines()[-1])
