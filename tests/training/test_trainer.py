"""Against stock TRL, on tiny real models."""

import inspect
import json
from pathlib import Path

import pytest
import torch
import transformers
import trl
from helpers import TIDE, call, chat, config, dataset, numbered_chats, say, trained_runs, trainer
from peft import LoraConfig
from vision_models import seeing
from vocabularies import chatml_tokenizer, template, tiny_model, tokenizer

from trl_ext import SFTConfig, SFTTrainer, pack_dataset, prepare_dataset
from trl_ext.training.trl_seams import check_seams

CHATS = [chat("Hi there", "Hello.", "Bye", "See you", system="Be brief."), chat("2+2?", "4")]
TOOL_CHAT = [
    say("user", "Tide?"),
    say("assistant", "", tool_calls=[call({"port": "Brest"})]),
    say("tool", "06:40"),
    say("assistant", "Dawn."),
]
SHAPES = {
    "text": ([{"text": "The sky is blue."}, {"text": "Grass is green."}], {}),
    "another text field": ([{"body": "The sky is blue."}], {"dataset_text_field": "body"}),
    "truncated at the start": ([{"text": "one two three four five six"}], {"max_length": 4, "truncation_mode": "keep_end"}),
    "shuffled": ([{"text": f"Row {n}"} for n in range(9)], {"shuffle_dataset": True}),
    "messages": (CHATS, {}),
    "messages, answers only": (CHATS, {"assistant_only_loss": True}),
    "ShareGPT": ([{"conversations": [{"from": "user", "value": "Hi"}, {"from": "assistant", "value": "Yo"}]}], {}),
    "text beside its conversation": ([{"conversations": CHATS[1]["messages"], "text": "Formatted."}], {}),
    "tools": ([{"messages": TOOL_CHAT, "tools": json.dumps([TIDE])}], {}),
    "prompt/completion": ([{"prompt": "The sky is", "completion": " blue."}, {"prompt": "Gr", "completion": "ass"}], {}),
    "prompt/completion, all": ([{"prompt": "The sky is", "completion": " blue."}], {"completion_only_loss": False}),
    "conversational completion": ([{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in CHATS], {}),
    "ids": ([{"input_ids": [5, 6, 7]}], {}),
    "ids and masks": ([{"input_ids": [5, 6, 7, 8], "completion_mask": [0, 1, 1, 1], "assistant_masks": [1, 1, 0, 1]}], {"completion_only_loss": True}),
    "packed": ([{"text": "word " * n} for n in range(1, 9)], {"packing": True, "max_length": 12}),
    "wrapped": ([{"text": "word " * n} for n in range(1, 9)], {"packing": True, "max_length": 12, "packing_strategy": "wrapped"}),
}  # fmt: skip


def stock_config(**options):
    return trl.SFTConfig("out", use_cpu=True, bf16=False, report_to="none", save_strategy="no", **options)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
@pytest.mark.parametrize("shape", SHAPES)
def test_clean_data_gives_stock_trls_ids_and_trained_text(shape, name):
    rows, options = SHAPES[shape]
    if name == "llama3_1" and options.get("assistant_only_loss"):
        name = "llama3"
    tok = tokenizer(name)
    stock = trl.SFTTrainer(
        tiny_model(tok, hidden_size=8), stock_config(**options), train_dataset=dataset(rows), processing_class=tok
    ).train_dataset
    ours = prepare_dataset(dataset(rows), tok, stock_config(**options)).dataset
    assert list(ours["input_ids"]) == list(stock["input_ids"])
    # Stock also trains the newline after a stop token.
    assert [[run.rstrip("\n") for run in trained_runs(row, tok)] for row in ours] == [
        [run.rstrip("\n") for run in trained_runs(row, tok)] for row in stock
    ]


# Adam blows up the rounding of a gradient near zero, and a fold sums in another order.
@pytest.mark.parametrize(("optim", "folds"), [("adamw_torch", False), ("sgd", True)])
def test_training_takes_the_same_steps_as_stock_trl(optim, folds):
    weights = []
    for kind in (trl.SFTTrainer, SFTTrainer):
        tok = chatml_tokenizer()
        model, args = (
            tiny_model(tok),
            stock_config(max_steps=3, learning_rate=1e-2, per_device_train_batch_size=2, optim=optim),
        )
        args.share_prefixes = folds
        built = kind(model, args, None, dataset(numbered_chats(8)), processing_class=tok, formatting_func=None)
        built.train()
        assert built.args is args
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


@pytest.mark.parametrize("strategy", ["bfd", "binpack", "bfd_split", "sequential"])
def test_packed_loss_equals_unpacked_loss(strategy):
    rows, options = (
        numbered_chats(12),
        {
            "assistant_only_loss": True,
            "per_device_train_batch_size": 12,
            "per_device_eval_batch_size": 12,
            "max_steps": 1,
        },
    )
    model = tiny_model(chatml_tokenizer(), initializer_range=0.3)
    unpacked = trainer(rows, model=model, eval_rows=rows, **options).evaluate()["eval_loss"]
    model = tiny_model(chatml_tokenizer(), initializer_range=0.3)
    packed = trainer(
        rows,
        model=model,
        eval_rows={"a": dataset(rows)},
        packing=True,
        packing_strategy=strategy,
        max_length=200,
        **options,
    )
    assert len(packed.train_dataset) < 6
    losses = [
        packed.evaluate()["eval_a_loss"],
        packed.evaluate(dataset(rows))["eval_loss"],
        packed.evaluate({"name": dataset(rows)})["eval_name_loss"],
        packed.evaluate(dataset(packed.train_dataset.to_list()))["eval_loss"],
        packed.evaluate(dataset(rows).to_iterable_dataset())["eval_loss"],
        packed.train().training_loss,
    ]
    assert losses == pytest.approx([unpacked] * 6, rel=1e-5)
    assert set(packed.data_reports) == {"train", "a", "eval", "name"}


def test_data_packed_beforehand_stays_isolated():
    rows = prepare_dataset(dataset(numbered_chats(6)), chatml_tokenizer(), config()).dataset
    model = lambda: tiny_model(chatml_tokenizer(), initializer_range=0.3)  # noqa: E731
    losses = [
        trainer(data, model=model(), max_steps=1).train().training_loss for data in (rows, pack_dataset(rows, 200))
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize("make_config", [config, stock_config])
def test_sequential_order_reaches_the_optimizer(make_config):
    rows, tok = [{"input_ids": [n, n, n]} for n in range(20, 60)], chatml_tokenizer()
    args = make_config(packing=True, packing_strategy="sequential", max_length=7, per_device_train_batch_size=2)
    built = SFTTrainer(tiny_model(tok), args, train_dataset=dataset(rows), processing_class=tok)
    assert torch.cat([batch["input_ids"].flatten() for batch in built.get_train_dataloader()])[::3].tolist() == list(
        range(20, 60)
    )
    assert args.packing_strategy == "sequential"


def test_lora_from_a_folder_with_a_formatting_func_learns(model_folder):
    built = SFTTrainer(
        model_folder,
        config(max_steps=20, learning_rate=2e-2, packing=True, max_length=64, logging_steps=1),
        train_dataset=dataset([{"n": n} for n in range(20)]),
        peft_config=LoraConfig(target_modules="all-linear"),
        formatting_func=lambda row: f"Question {row['n']} and the number",
    )
    built.train()
    assert built.state.log_history[-2]["loss"] < built.state.log_history[0]["loss"] - 0.1
    assert built.processing_class.decode(built.train_dataset[0]["input_ids"]).startswith(
        "Question 10 and the number<|im_end|>"
    )


@pytest.mark.parametrize(
    "args", [None, transformers.TrainingArguments("out", use_cpu=True, report_to="none")], ids=["none", "plain"]
)
def test_the_defaults_train_without_a_gpu(model_folder, args):
    assert SFTTrainer(model_folder, args, train_dataset=dataset(numbered_chats(2))).train().training_loss > 0


@pytest.mark.parametrize("by_name", [False, True])
def test_it_takes_each_of_trls_arguments_by_place_and_by_name(by_name):
    stock = inspect.signature(trl.SFTTrainer)
    tok, callback, metrics = chatml_tokenizer(), transformers.TrainerCallback(), lambda prediction: {}
    values = {name: spec.default for name, spec in stock.parameters.items()} | {
        "model": tiny_model(tok),
        "args": config(),
        "train_dataset": dataset([{"n": 1}]),
        "eval_dataset": dataset([{"n": 2}]),
        "processing_class": tok,
        "compute_metrics": metrics,
        "callbacks": [callback],
        "peft_config": LoraConfig(target_modules=["q_proj"]),
        "formatting_func": lambda row: f"Row {row['n']}",
    }
    built = SFTTrainer(**values) if by_name else SFTTrainer(*values.values())
    assert tok.decode(built.eval_dataset[0]["input_ids"]) == "Row 2<|im_end|>" and built.model.peft_config
    assert built.compute_metrics is metrics and callback in built.callback_handler.callbacks
    assert inspect.signature(SFTTrainer) == stock


@pytest.mark.parametrize("streams", [False, True])
def test_other_columns_reach_a_custom_collator(streams):
    seen = set()

    def collate(rows):
        seen.update((row["topic"], len(row["input_ids"])) for row in rows)
        return trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)(rows)

    rows = dataset([{"text": "x" * n, "topic": f"t{n}"} for n in range(4)])
    trainer(
        rows.to_iterable_dataset() if streams else rows,
        given={"data_collator": collate},
        remove_unused_columns=False,
        max_masked_fraction=0.5,
        max_steps=1,
    )
    assert seen == {("t1", 2), ("t2", 3), ("t3", 4)}


def test_prepare_dataset_applies_the_token_and_template_options_as_the_trainer_does():
    Path("own.jinja").write_text(template("qwen2"))
    options, tok = {"eos_token": "<|eos|>", "chat_template_path": "own.jinja"}, chatml_tokenizer()
    for rows in (CHATS, [{"text": "Hi"}]):
        alone = prepare_dataset(dataset(rows), tok, config(**options)).dataset
        assert alone[:] == trainer(rows, **options).train_dataset[:] != trainer(rows).train_dataset[:]
    assert tok.eos_token == "<|im_end|>"


def test_padded_ids_lose_their_padding():
    rows = [{"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}]
    assert trainer(rows).train_dataset[0] == {"input_ids": [5, 6], "labels": [5, 6]}


def test_text_data_with_a_processor_is_prepared_by_us():
    vision = seeing("llava")
    built = trainer([chat("Hi", "Hello")], *vision, assistant_only_loss=True, packing=True)
    assert trained_runs(built.train_dataset[0], vision[0].tokenizer) == [" Hello</s>"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"packing_strategy": "best"}, "'bfd', 'binpack', 'bfd_split', 'sequential', 'wrapped'"),
        ({"overlong_strategy": "cut"}, "'truncate', 'drop', 'error', 'split', 'split_turns'"),
        ({"train_on_turns": "first"}, "'all', 'last'"),
        ({"on_bad_rows": True}, "'error', 'drop'"),
        ({"max_masked_fraction": 10}, "from 0 to 1"),
        ({"max_length": 0}, "at least 1"),
        ({"packing": True, "max_length": None}, "needs max_length"),
        ({"eval_packing": True, "max_length": None}, "needs max_length"),
        ({"packing_strategy": "bfd_split", "overlong_strategy": "drop"}, "contradicts"),
        ({"packing_strategy": "sequential", "shuffle_dataset": True}, "keeps the order"),
        ({"packing_strategy": "sequential", "train_sampling_strategy": "random"}, "keeps the order"),
        ({"instruction_template": "Q:"}, "needs response_template"),
        ({"response_template": ""}, "marker's text"),
        ({"min_tokens": 9, "max_tokens": 8}, "above max_tokens"),
    ],
)
def test_wrong_settings_fail_when_the_config_is_built(options, words):
    with pytest.raises(ValueError, match=words):
        SFTConfig("out", **options)


def test_a_moved_seam_fails_clearly():
    class Later(trl.SFTTrainer):
        def _prepare_dataset(self, dataset, options):
            return dataset

    with pytest.raises(RuntimeError, match="_prepare_dataset is gone or takes other arguments"):
        check_seams(Later)

    class Bypassing(SFTTrainer):
        def _prepare_dataset(self, dataset, *args):
            return dataset

    with pytest.raises(RuntimeError, match="no longer takes its training data"):
        Bypassing(
            tiny_model(chatml_tokenizer()),
            config(),
            train_dataset=dataset([{"input_ids": [5, 6]}]),
            processing_class=chatml_tokenizer(),
        )


def test_a_subclass_may_format_the_rows_and_choose_its_columns_after_the_constructor():
    class Own(SFTTrainer):
        def _prepare_dataset(self, dataset, processing_class, args, packing, formatting_func, name):
            return super()._prepare_dataset(dataset, processing_class, args, packing, lambda row: row["text"] * 2, name)

        def _set_signature_columns_if_needed(self):
            self._signature_columns = self.columns

    tok = chatml_tokenizer()
    built = Own(tiny_model(tok), config(max_steps=1), None, dataset([{"text": "ab"}]), None, tok)
    built.columns = ["input_ids", "labels"]
    assert tok.decode(built.train_dataset[0]["input_ids"]) == "abab<|im_end|>" and built.train().training_loss > 0
