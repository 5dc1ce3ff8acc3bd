import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import trl
from helpers import chat, config, dataset, numbered_chats, prepare, say, trainer, write_jsonl
from recording import sharded_stream
from vocabularies import chatml_tokenizer, tiny_model
from weights import KINDS, first_step, formula, new_model, weighted_chats

from trl_ext import DataError, MaskedDataError, SFTTrainer, load_data
from trl_ext.cli import main
from trl_ext.training.loss import WeightedLoss

MODES = {
    "one batch": {"share_prefixes": False},
    "folded": {},
    "accumulated": {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 3},
    "packed": {"packing": True, "max_length": 160, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 4},
    "flattened": {"packing": True, "max_length": 160, "padding_free": True},
    "shared_prefix": {"packing": True, "packing_strategy": "shared_prefix", "max_length": 160},
}
END = "<|im_end|>"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", KINDS)
def test_the_first_loss_and_the_evaluation_loss_are_the_formulas(kind, mode):
    logs, expected = (
        first_step(weighted_chats(), **KINDS[kind], **MODES[mode]),
        formula(weighted_chats(), **KINDS[kind]),
    )
    assert [logs["loss"], logs["eval_loss"]] == pytest.approx([expected] * 2, abs=2e-4)


def test_the_kinds_differ_by_far_more_than_the_tolerance():
    losses = sorted(formula(weighted_chats(), **options) for options in KINDS.values())
    assert min(np.diff(losses)) > 2e-3


def test_gradients_do_not_depend_on_the_mode_or_on_the_weights_scale():
    norms = [first_step(weighted_chats(), **KINDS["all"], **options)["grad_norm"] for options in MODES.values()]
    tiny = [row | {"w": row["w"] * 1e-6} for row in weighted_chats()]
    assert [*norms, first_step(tiny, **KINDS["all"])["grad_norm"]] == pytest.approx([norms[0]] * 7, rel=1e-4)


@pytest.mark.parametrize("way", ["loss_weight", "loss_scale", "stream", "file", "prepared"])
def test_each_spelling_and_each_way_in_gives_the_same_loss(way, model_folder):
    rows, options = weighted_chats(way if way.startswith("loss") else "weight"), KINDS["all"]
    if way == "stream":
        rows = sharded_stream(rows)
    elif way == "file":
        rows = load_data(write_jsonl("a.jsonl", [row | {"w": str(row["w"])} for row in rows]))
    elif way == "prepared":
        flags = [f"--{name}={value}" for name, value in options.items()]
        assert (
            main(
                [
                    "prepare",
                    f"--model_name_or_path={model_folder}",
                    "--dataset_name",
                    write_jsonl("a.jsonl", rows),
                    "--output_dir=p",
                    *flags,
                ]
            )
            == 0
        )
        assert json.loads(Path("p/trl_ext_manifest.json").read_text())["format_version"] == 2
        rows, options = load_data("p"), {"assistant_only_loss": None}
    assert first_step(rows, **options)["loss"] == pytest.approx(formula(weighted_chats(), **KINDS["all"]), abs=2e-4)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("packing", [False, True])
def test_a_weight_that_first_appears_late_counts(streams, packing):
    late = chat("Q", "B", system="S")
    late["messages"][2]["weight"] = 500
    rows = [chat("Q", "A", system="S")] * 1000 + [late]
    built = trainer(
        sharded_stream(rows) if streams else load_data(write_jsonl("a.jsonl", rows)),
        model=new_model(),
        assistant_only_loss=True,
        packing=packing,
        max_steps=1,
        per_device_eval_batch_size=2000,
    )
    expected = (2 * formula(rows[:1]) + formula([late])) / 3
    assert built.evaluate(built.train_dataset)["eval_loss"] == pytest.approx(expected, abs=2e-4)
    assert abs(expected - formula(rows[:1])) > 0.01


def test_in_an_update_with_weights_the_batches_without_any_get_1():
    labels = torch.tensor([[-100, 5, 6]])
    batches = [{"labels": labels}, {"labels": labels, "trl_ext_weights": torch.tensor([[9, 0.5, 3]])}]
    assert not WeightedLoss().start_step(batches[:1]) and list(batches[0]) == ["labels"]
    assert WeightedLoss().start_step(batches) and batches[0]["trl_ext_weights"].tolist() == [[1, 1, 1]]


def test_data_without_weights_gets_no_column():
    row = chat("Q", "A", "R", "B")
    row["messages"][1]["weight"], row["messages"][3]["weight"] = 0, 1
    assert prepare([row], chatml_tokenizer(), assistant_only_loss=True).dataset.column_names == ["input_ids", "labels"]


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, "heavy", [1]])
@pytest.mark.parametrize("where", ["message", "row"])
def test_a_weight_that_is_no_number_from_0_up_makes_a_bad_row(weight, where):
    bad = (
        {"messages": [say("user", "Q"), say("assistant", "A", weight=weight)]}
        if where == "message"
        else chat("Q", "A") | {"w": weight}
    )
    rows = [chat("Q", "B") | {"w": 1}, bad]
    with pytest.raises(DataError, match="row 1: .*weight"):
        prepare(sharded_stream(rows), chatml_tokenizer(), weight_column="w")
    report = prepare(sharded_stream(rows), chatml_tokenizer(), weight_column="w", on_bad_rows="drop").report
    assert (report.rows_kept, report.dropped["bad_row"].rows) == (1, [1])


def test_a_row_of_weight_0_is_dropped_and_an_unnamed_weight_column_is_warned_of():
    rows = [chat("Q", f"A{n}") | {"weight": n} for n in range(10)]
    assert prepare(rows, chatml_tokenizer(), weight_column="weight").report.dropped["zero_weights"].rows == [0]
    with pytest.raises(DataError, match="weight_column='weight'"):
        prepare(load_data(rows), chatml_tokenizer())
    with pytest.raises(DataError, match="weight_column is 'wieght'"):
        prepare(rows, chatml_tokenizer(), weight_column="wieght")


@pytest.mark.parametrize(("row", "options"), [(chat("Anyone?"), {}), (chat("x" * 99, "A"), {"max_length": 64})])
def test_prompt_weight_alone_does_not_satisfy_the_guard(row, options):
    with pytest.raises(MaskedDataError):
        prepare([row], chatml_tokenizer(), prompt_loss_weight=0.5, **options)


@pytest.mark.parametrize(
    ("given", "options"),
    [
        ({}, {"label_smoothing_factor": 0.1}),
        ({}, {"loss_type": "dft"}),
        ({"compute_loss_func": lambda *_, **__: 0}, {}),
        ({"data_collator": lambda rows: trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)(rows)}, {}),
        ({}, {"weight_column": "w", "dataset_kwargs": {"skip_prepare_dataset": True}}),
    ],
)
def test_a_loss_that_cant_take_weights_refuses_them(given, options):
    with pytest.raises(ValueError, match="would (be )?ignore"):
        trainer(weighted_chats(), given=given, **options)


def test_a_subclass_gets_the_weights_through_super_and_is_refused_without():
    def train(loss):
        kind = type("Sub", (SFTTrainer,), {"compute_loss": loss})
        return kind(
            new_model(),
            config(assistant_only_loss=True, max_steps=1),
            None,
            dataset(weighted_chats()),
            None,
            chatml_tokenizer(),
        ).train()

    through_super = train(lambda self, *args, **kwargs: SFTTrainer.compute_loss(self, *args, **kwargs))
    assert through_super.training_loss == pytest.approx(formula(weighted_chats()), abs=2e-4)
    with pytest.raises(ValueError, match="compute_loss doesn't apply them"):
        train(lambda self, model, inputs, **_: model(**inputs).loss)


@pytest.mark.parametrize("counts_tokens", [True, False])
def test_with_equal_weights_a_routers_loss_is_added_as_without_them(counts_tokens):
    def loss(**options):
        model = tiny_model(chatml_tokenizer(), "qwen3_moe", router_aux_loss_coef=0.5)
        rows = [chat(f"Q{n}", f"A{n}") | {"w": 3} for n in range(4)]
        steps = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 1}
        built = trainer(rows, model=model, **steps, **options)
        built.model_accepts_loss_kwargs = counts_tokens
        return built.train().training_loss

    assert loss(weight_column="w") == pytest.approx(loss(), abs=1e-5)
    assert loss() > loss(router_aux_loss_coef=0) + 0.4


class OwnStep(SFTTrainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        assert num_items_in_batch == sum(
            int((row != -100).sum()) for row in map(torch.tensor, self.train_dataset["labels"])
        )
        loss = self.compute_loss(model.train(), inputs) / self.current_gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


class CastingAsDeepSpeed(SFTTrainer):
    def _prepare_input(self, data):
        return data.half() if torch.is_tensor(data) and data.is_floating_point() else super()._prepare_input(data)


@pytest.mark.parametrize("kind", [OwnStep, CastingAsDeepSpeed])
def test_the_weights_and_the_sources_count_whoever_calls_the_loss(kind):
    rows = [row | {"w": row["w"] * 1e5} for row in weighted_chats()]
    steps = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "max_steps": 1, "logging_steps": 1}
    built = kind(
        new_model(),
        config(weight_column="w", source_column="origin", **steps),
        None,
        dataset(rows),
        None,
        chatml_tokenizer(),
    )
    built.train()
    expected = [formula(part, weight_column="w") for part in (rows, rows[:3])]
    assert [built.state.log_history[0][key] for key in ("loss", "loss/b")] == pytest.approx(expected, abs=2e-4)


def test_the_samples_show_weights():
    shown = str(prepare(weighted_chats()[:1], chatml_tokenizer(), assistant_only_loss=True, weight_column="w").report)
    assert f"⟦A{END}⟧×0.125" in shown and f"B{END}⟧×0.25" in shown


@pytest.mark.parametrize("mode", ["folded", "packed"])
@pytest.mark.parametrize("kind", ["plain", "all"])
def test_the_loss_of_a_source_is_that_of_its_rows_alone(kind, mode):
    rows = (
        weighted_chats()
        if kind == "all"
        else [chat("Q", "A" * (n + 1), system="S") | {"origin": "ab"[n < 3]} for n in range(8)]
    )
    logs = first_step(rows, source_column="origin", **KINDS.get(kind, {}), **MODES[mode])
    for name in "ab":
        alone = formula([row for row in rows if row["origin"] == name], **KINDS.get(kind, {}))
        assert [logs[f"loss/{name}"], logs[f"eval_loss/{name}"]] == pytest.approx([alone] * 2, abs=2e-4)


def test_weights_that_a_subclass_keeps_from_the_batches_stop_the_run():
    class Narrow(SFTTrainer):
        def _set_signature_columns_if_needed(self):
            self._signature_columns = ["input_ids", "labels"]

    with pytest.raises(ValueError, match="doesn't reach the batches"):
        Narrow(
            new_model(), config(weight_column="w"), None, dataset(weighted_chats()), None, chatml_tokenizer()
        ).train()


def test_a_prepared_stream_that_cant_hold_late_weights_says_so():
    with pytest.raises(DataError, match="first weights come after"):
        list(prepare(sharded_stream([chat("Q", "A")] * 1000 + weighted_chats()), chatml_tokenizer()).dataset)


def test_evaluation_needs_neither_column_and_a_sources_loss_is_better_when_lower():
    options = {"weight_column": "w", "source_column": "origin", "assistant_only_loss": True}
    held = [chat("Q", "A", system="S")]
    assert trainer(weighted_chats(), model=new_model(), eval_rows=held, **options).evaluate()[
        "eval_loss"
    ] == pytest.approx(formula(held), abs=2e-4)
    assert config(metric_for_best_model="eval_loss/a").greater_is_better is False


def test_the_sources_of_a_list_of_files_reach_neither_a_custom_collator_nor_the_model():
    rows = load_data([write_jsonl(f"{name}.jsonl", numbered_chats(3)) for name in "ab"])
    assert prepare(rows, chatml_tokenizer()).dataset.column_names == ["input_ids", "labels"]
    built = trainer(rows, max_steps=1)
    built.data_collator = transformers.DataCollatorForSeq2Seq(built.processing_class)
    assert built.train().training_loss > 0

    class ByLogits(SFTTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    model, given = new_model(), []
    model.model.register_forward_pre_hook(lambda _, args, kwargs: given.extend(kwargs), with_kwargs=True)
    assert (
        ByLogits(model, config(packing=True, max_steps=1), None, rows, None, chatml_tokenizer()).train().training_loss
        > 0
    )
    assert "input_ids" in given and "trl_ext_sources" not in given
