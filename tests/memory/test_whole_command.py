"""`memory_limit` against the peak resident memory of real processes. Each limit is one that a refusal suggested."""

import sys

import helpers
import pytest
import torch
from folds import adapter, model
from helpers import chat, dataset, numbered_chats, trainer, write_jsonl
from peaks import peak_bytes, room_of
from resident import command, with_metrics
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext.errors import ModelError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
RUN = "--model_name_or_path model --dataset_name rows.jsonl --max_steps 1 --report_to none --use_cpu true --bf16 false"


def save(rows, **sizes):
    tiny_model(chatml_tokenizer(), "llama", **sizes).save_pretrained("model")
    chatml_tokenizer().save_pretrained("model")
    write_jsonl("rows.jsonl", rows)


def test_the_limits_that_check_and_evaluate_suggest_hold_through_the_answers():
    """Eight prompts at once take 300 MiB in one MLP."""
    save([chat(f"Q{n} " + "xyz " * 100, "A") for n in range(8)], intermediate_size=8192, num_hidden_layers=1)
    options = f"{RUN} --per_device_train_batch_size 1 --output_dir out"
    limit = command(f"check {options} --memory_limit 100MiB").suggested_mib
    trained = command(f"train {options} --memory_limit {limit}MiB")
    assert trained.status == 0 and "No answers" not in trained.text and trained.peak_mib <= limit, trained.text

    options = "evaluate out rows.jsonl --max_new_tokens 2 --use_cpu true"
    limit = command(f"{options} --memory_limit 100MiB").suggested_mib
    evaluated = command(f"{options} --memory_limit {limit}MiB")
    assert evaluated.status == 0 and evaluated.peak_mib <= limit, evaluated.text


def test_the_limit_that_train_suggests_holds_through_saving_and_loading_the_best_checkpoint():
    save(numbered_chats(4), hidden_size=512, intermediate_size=4096, num_hidden_layers=8)
    options = f"train {RUN} --output_dir out --eval_fraction 0.25 --eval_strategy steps --eval_steps 1 --save_steps 1"
    options += " --load_best_model_at_end true --max_steps 2"
    limit = command(f"{options} --memory_limit 100MiB").suggested_mib
    trained = command(f"{options} --memory_limit {limit}MiB")
    assert trained.status == 0 and trained.peak_mib <= limit, trained.text


def test_the_limit_that_the_trainer_suggests_holds_the_logits_for_compute_metrics():
    limit = with_metrics("100MiB", rows=64).suggested_mib  # under which training itself is refused
    gathered = with_metrics(f"{limit}MiB", rows=64)
    assert gathered.status == 0 and "eval_rows" in gathered.text and gathered.peak_mib <= limit, gathered


def rows_of(count, length):
    return [{"input_ids": [10 + n % 200, *[11] * length]} for n in range(count)]


HERE = {"use_cpu": True, "bf16": False, "max_steps": 1, "max_length": None}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"argmax": 1},
        {"batch_eval_metrics": True},
        {"eval_accumulation_steps": 1},
        {"eval_do_concat_batches": False},
    ],
    ids=str,
)
def test_compute_metrics_is_refused_before_step_1_only_near_its_real_peak(options):
    def built():
        own, given = (
            dict(options),
            {"compute_metrics": lambda found, compute_result=True: {"rows": len(found.predictions)}},
        )
        if own.pop("argmax", False):
            given["preprocess_logits_for_metrics"] = lambda logits, _: logits.argmax(-1)
        own |= HERE | {"eval_strategy": "steps", "eval_steps": 1}
        small = model(vocab_size=20_000, num_hidden_layers=1)
        return trainer(rows_of(1, 3), model=small, eval_rows=rows_of(24, 19), given=given, **own)

    peak, tight, roomy = peak_bytes(built().train), built(), built()
    with room_of(tight, int(0.95 * peak)), pytest.raises(ModelError, match="Evaluating a batch of 8 x 20.*logits.*Fix"):
        tight.train()
    with room_of(roomy, int(1.5 * peak)):
        roomy.train()
    assert tight.state.global_step == 0 and any("eval_rows" in entry for entry in roomy.state.log_history)


def test_logits_that_no_machine_holds_are_refused_without_a_limit():
    huge, given = model(vocab_size=100_000, hidden_size=4, num_hidden_layers=1), {"compute_metrics": lambda _: {}}
    options = HERE | {"eval_strategy": "steps", "eval_steps": 1}
    evaluating = trainer(rows_of(1, 3), model=huge, eval_rows=rows_of(1000, 999) * 3, given=given, **options)
    with pytest.raises(ModelError, match="3,000,000 evaluation tokens takes at least.*batch_eval_metrics"):
        evaluating.train()
    with pytest.raises(ModelError, match="3,000,000 evaluation tokens"):
        evaluating.evaluate()
    assert evaluating.state.global_step == 0


def test_building_and_saving_an_adapter_makes_no_float32_copy_of_the_embedding():
    def build_and_save():
        trainer(numbered_chats(1), model=base, given=adapter("lora"), **HERE).save_model()

    base = model(vocab_size=30_000, hidden_size=1024, num_hidden_layers=1).bfloat16()
    assert peak_bytes(build_and_save) < 1.5 * base.lm_head.weight.nbytes


def test_a_run_whose_gradients_cannot_fit_is_refused_without_making_them():
    def refused():
        with pytest.raises(ModelError, match="needs.*gradients"):
            built.train()

    built = trainer(rows_of(1, 9), model=model(hidden_size=256, intermediate_size=2048), **HERE)
    with room_of(built, 8 << 20):
        assert peak_bytes(refused) <= 8 << 20


def test_an_evaluation_example_that_cannot_fit_is_refused_before_step_1():
    built = trainer(rows_of(1, 9), model=model(intermediate_size=1024), eval_rows=rows_of(1, 2000), **HERE)
    with room_of(built, 16 << 20), pytest.raises(ModelError, match="Evaluating an example of 2,001 tokens"):
        built.train()
    assert built.state.global_step == 0


def test_an_evaluation_outside_training_keeps_to_the_limit():
    built, found = trainer(rows_of(1, 9), model=model(intermediate_size=4096), **HERE), []
    rows = dataset(rows_of(8, 100))
    limit = peak_bytes(lambda: found.append(built.evaluate(rows)["eval_loss"])) // 3
    with room_of(built, limit):
        assert peak_bytes(lambda: found.append(built.evaluate(rows)["eval_loss"])) <= limit
    assert found[1] == pytest.approx(found[0], abs=1e-5)


MANY_SHAPES = """
import psutil, torch
from trl_ext.memory import keep_to
keep_to(1 << 30, torch.device("cpu"))
weight, before = torch.ones(576, 576, dtype=torch.bfloat16), psutil.Process().memory_info().rss
for tokens in range(20, 420):
    torch.ones(tokens, 576, dtype=torch.bfloat16) @ weight
print(psutil.Process().memory_info().rss - before)
"""


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_bf16"), reason="no plan chooses bfloat16 on this CPU")
def test_under_a_limit_micro_batches_of_many_sizes_leave_no_kernels_behind():
    unset = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"}  # an earlier test's limit has set these
    script = f"import os\nfor name in {unset}: os.environ.pop(name, None){MANY_SHAPES}"
    assert int(helpers.python("-c", script).stdout) < 80 << 20
