"""A run whose model can't learn, or whose result wouldn't work, is stopped or warned of."""

import copy
import json
import math
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import trl
from helpers import chat, config, dataset, numbered_chats, prepare, trainer
from peft import LoraConfig, PeftModel
from recording import sharded_stream
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, GenerationConfig, TrainerCallback
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import DataError, SFTTrainer
from trl_ext.errors import DataWarning, ModelError

ROWS, STEPWISE = numbered_chats(8), {"logging_steps": 1, "save_strategy": "steps", "save_steps": 1}
SKIP = {"dataset_kwargs": {"skip_prepare_dataset": True}}


def lora(**options):
    return {"peft_config": LoraConfig(**{"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | options)}


def from_folder(folder, rows=ROWS, given=None, **options):
    return SFTTrainer(folder, config(**{"max_steps": 1} | options), train_dataset=dataset(rows), **given or {})


def logged(built):
    return [entry["loss"] for entry in built.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("steps", "options"), [(50, {"logging_steps": 1}), (1, {}), (50, STEPWISE)])
def test_adam_in_float16_is_stopped_and_nothing_of_it_saved(steps, options):
    options = options | {"optim": "adamw_torch", "max_steps": steps, "upcast_trainable_weights": False}
    built = trainer(ROWS, model=tiny_model(chatml_tokenizer()).half(), **options)
    with pytest.raises(ModelError, match="NaN.*bfloat16"):
        built.train()
    with pytest.raises(ModelError, match="NaN"):
        built.save_model()
    assert built.state.global_step <= 2 and 0 not in logged(built) and not list(Path("out").rglob("*.safetensors"))


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_weight_that_isnt_finite_is_found_before_step_one_though_no_loss_shows_it(value):
    model = tiny_model(chatml_tokenizer(), tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[3, 0] = value
    with pytest.raises(ModelError, match="Before step 1, model.embed_tokens.weight"):
        trainer(ROWS, model=model).train()


def test_a_good_checkpoint_is_not_rotated_away():
    class Spoiling(TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **kwargs):
            if state.global_step == 2:
                model.model.norm.weight.data[0] = math.nan

    with pytest.raises(ModelError, match="NaN"):
        trainer(ROWS, given={"callbacks": [Spoiling()]}, max_steps=5, save_total_limit=1, **STEPWISE).train()
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]


def with_nan_at(steps, **options):
    class Odd(SFTTrainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + (math.nan if self.state.global_step in steps else 0)

    return Odd(
        tiny_model(chatml_tokenizer()),
        config(logging_steps=1, **options),
        None,
        dataset(ROWS),
        None,
        chatml_tokenizer(),
    )


def test_a_nan_loss_that_leaves_the_weights_alone_is_logged_as_nan_and_stops_only_if_it_lasts():
    built = with_nan_at([1], max_steps=3)
    built.train()
    assert list(map(math.isnan, logged(built))) == [False, True, False]
    with pytest.raises(ModelError, match="NaN for 19 steps"):
        with_nan_at(range(99), max_steps=50).train()


def test_a_loss_scalers_skipped_steps_are_fine():
    built = trainer(ROWS, max_steps=30, learning_rate=1e-2, logging_steps=1)
    built.accelerator.scaler, built.accelerator.native_amp = (
        torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-3),
        True,
    )
    built.model.model.norm.register_forward_hook(lambda _, __, out: out.half().float())
    built.train()
    losses = logged(built)
    assert losses[0] == pytest.approx(losses[1]) and losses[-1] < losses[0] - 0.5


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_loss_scaler_that_skips_every_step_stops_the_run(optim):
    built = trainer(ROWS, max_steps=120, optim=optim)
    built.accelerator.scaler, built.accelerator.native_amp = torch.amp.GradScaler("cpu", backoff_factor=0.99), True
    built.model.model.norm.weight.register_hook(lambda gradient: gradient * math.inf)
    with pytest.raises(ModelError, match="Stopped at step 100: .* NaN for 100 steps"):
        built.train()


@pytest.fixture
def adapter(model_folder):
    built = from_folder(model_folder, given=lora(), output_dir="adapter", learning_rate=0.1, **STEPWISE)
    built.train()
    built.save_model()
    built.save_state()
    return "adapter"


@pytest.mark.parametrize("loader", ["peft", "transformers"])
def test_a_frozen_adapter_can_be_evaluated_but_not_trained(adapter, model_folder, loader):
    base = AutoModelForCausalLM.from_pretrained(model_folder if loader == "peft" else adapter)
    built = trainer(ROWS, model=PeftModel.from_pretrained(base, adapter) if loader == "peft" else base)
    assert built.evaluate(dataset(ROWS))["eval_loss"] > 0
    with pytest.raises(ModelError, match="is_trainable=True"):
        built.train()


@pytest.mark.parametrize(("steps", "stopped"), [(50, 20), (5, 5)])
def test_gradients_that_stay_zero_stop_the_run(steps, stopped):
    built = trainer(ROWS, given=lora(), max_steps=steps)
    for name, weight in built.model.named_parameters():
        weight.data *= "lora_" not in name
    with pytest.raises(ModelError, match=f"step {stopped}: all gradients were zero"):
        built.train()


@pytest.mark.parametrize("way", ["dataset", "packed", "stream", "skipped", "evaluation", "label"])
def test_an_id_beyond_the_embedding_is_named_with_its_row(way):
    tok = chatml_tokenizer()
    model, rows = tiny_model(tok), [{"text": ""}] + [{"text": "x" * n} for n in range(1, 12)] + [{"text": "a <new>"}]
    tok.add_tokens("<new>")
    options = {"packed": {"packing": True, "max_length": 16}, "skipped": SKIP}.get(way, {})
    if way in ("skipped", "label"):
        rows = [{"input_ids": [5, 6], "labels": [5, 6]}] * 12 + [
            {"input_ids": [5, 6 if way == "label" else len(tok) - 1], "labels": [5, len(tok) - 1]}
        ]
    data = {"stream": (sharded_stream(rows), None), "evaluation": (rows[1:3], rows)}.get(way, (rows, None))
    with pytest.raises(ModelError, match=f"row 12 has the token id {len(tok) - 1}.*resize_token_embeddings"):
        trainer(data[0], tok, model, data[1], max_steps=1, **options).train()


def test_an_id_deep_in_a_stream_is_refused_before_its_step():
    rows = sharded_stream([{"input_ids": [5, 6]}] * 1000 + [{"input_ids": [5, 9999]}] * 500)
    with pytest.raises(ModelError, match="step 3 has the token id 9999"):
        trainer(rows, max_steps=5, per_device_train_batch_size=500).train()


@pytest.mark.parametrize("architecture", ["gpt2", "opt", "llama"])
def test_a_document_beyond_a_table_of_positions_is_refused_and_a_long_pack_is_not(architecture):
    def train(lengths, **options):
        model = tiny_model(chatml_tokenizer(), architecture, max_position_embeddings=16)
        return trainer(
            [{"input_ids": [5] * n} for n in lengths], model=model, max_steps=1, max_length=64, **options
        ).train()

    assert train([16, 9, 16], packing=True).training_loss > 0
    with (
        pytest.raises(ModelError, match="row 1 has 17 tokens.*positions has 16")
        if architecture != "llama"
        else nullcontext()
    ):
        train([3, 17])


def test_a_generation_config_that_cant_be_saved_is_repaired():
    model = tiny_model(chatml_tokenizer())
    model.generation_config.temperature, model.generation_config.top_p = 0.6, 0.9
    built = trainer(ROWS, model=model, max_steps=1)
    with pytest.warns(DataWarning, match="temperature=0.6"):
        built.train()
    built.save_model()
    assert not GenerationConfig.from_pretrained("out").do_sample


def test_whatever_else_would_fail_the_save_is_found_first():
    def train(**options):
        built = trainer(ROWS, max_steps=1, **options)
        built.args.note = lambda: "can't be pickled"
        return built.train()

    with pytest.raises(ModelError, match="could not be saved in out"):
        train(**STEPWISE)
    assert not list(Path("out").glob("checkpoint*"))
    with pytest.warns(DataWarning, match="could not be saved"):  # a run that saves nothing is right today
        assert train().global_step == 1


@pytest.mark.parametrize("is_released", [False, True])
def test_resuming_uses_a_changed_option_or_refuses_it(adapter, model_folder, is_released):
    if is_released:
        state = Path("adapter/checkpoint-1/trl_ext_state.json")
        state.write_text(json.dumps({k: v for k, v in json.loads(state.read_text()).items() if k != "options"}))
    for given, rate, words in ((lora(), 0.5, "learning_rate was 0.1"), (lora(lora_alpha=32), 0.1, "lora_alpha was 8")):
        with pytest.raises(ModelError, match=f"Can't resume: {words} .* Set it back"):
            from_folder(model_folder, given=given, learning_rate=rate, max_steps=4).train("adapter/checkpoint-1")
    built = from_folder(model_folder, given=lora(lora_dropout=0.5), learning_rate=0.1, max_steps=4)
    with pytest.warns(DataWarning, match="lora_dropout was 0.0 .* Using the new value"):
        built.train("adapter/checkpoint-1")
    assert built.model.base_model.model.model.layers[0].self_attn.q_proj.lora_dropout["default"].p == 0.5


def test_resuming_from_the_final_folder_checks_the_data_and_says_that_the_optimizer_is_new(adapter, model_folder):
    with pytest.raises(DataError, match="the data changed"):
        from_folder(model_folder, numbered_chats(9), lora(), max_steps=2).train(adapter)
    with pytest.warns(DataWarning, match="optimizer and its schedule start anew"):
        from_folder(model_folder, given=lora(), max_steps=2).train(adapter)


def test_an_adapters_folder_is_continued(adapter):
    built = from_folder(adapter, learning_rate=1e-7)
    built.train()
    built.save_model()
    torch.testing.assert_close(*(load_file(f"{folder}/adapter_model.safetensors") for folder in (adapter, "out")))
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize("packing", [False, True])
def test_the_evaluation_loss_is_the_mean_over_trained_tokens_at_any_batch_size(packing):
    model, rows = tiny_model(chatml_tokenizer(), initializer_range=0.3), [chat("Q", "A" * 4**n) for n in range(4)] * 2
    examples = prepare(rows, chatml_tokenizer(), assistant_only_loss=True).dataset.with_format("torch")
    with torch.no_grad():
        sums = [
            cross_entropy(model(row["input_ids"][None]).logits[0, :-1], row["labels"][1:], reduction="sum")
            for row in examples
        ]
    expected = float(sum(sums)) / sum(4**n + 1 for n in range(4)) / 2
    for size in (1, 3, 8):
        built = trainer(
            rows,
            model=copy.deepcopy(model),
            eval_rows=rows,
            assistant_only_loss=True,
            per_device_eval_batch_size=size,
            dataloader_drop_last=True,
            packing=packing,
            max_length=128,
        )
        assert built.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_collator_may_cut_rows_to_what_the_model_takes():
    def train(width):
        stock = trl.trainer.sft_trainer.DataCollatorForLanguageModeling(0)
        given = {"data_collator": lambda rows: {name: values[:, :width] for name, values in stock(rows).items()}}
        return trainer(
            ROWS,
            model=tiny_model(chatml_tokenizer(), "gpt2", n_positions=32),
            given=given,
            max_steps=1,
            max_length=None,
        ).train()

    assert train(32).training_loss > 0
    with pytest.raises(ModelError, match="step 1 has 33 tokens"):
        train(33)
