"""Run by `accelerate launch`. Takes folded updates under DDP and FSDP2, and writes what each rank saw to rank<N>.pt."""

import contextlib
import gc
import os
import signal
import tempfile
from functools import partial
from pathlib import Path

import classifiers
import datasets
import folds
import pytest
import replays
import torch
import yaml
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from folds import adapter, model, running_out
from helpers import config, dataset, numbered_chats
from transformers import TrainerCallback
from vision_models import seeing, sharing_images
from vocabularies import chatml_tokenizer, tiny_model

from trl_ext import SFTTrainer, load_data
from trl_ext.errors import Interrupted, ModelError
from trl_ext.memory import Budget
from trl_ext.training import balancing

RANK = int(os.environ.get("RANK", 0))
SHIPPED = yaml.safe_load((Path(__file__).parents[1] / "recipes/accelerate/fsdp2.yaml").read_text())["fsdp_config"]


class UnderFsdp(SFTTrainer):
    """accelerate only sets FSDP up for GPUs, though it runs on CPU ranks too."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        options = {name.removeprefix("fsdp_"): value for name, value in SHIPPED.items() if name != "fsdp_version"}
        options["cpu_offload"] = options.pop("offload_params", False)
        self.accelerator.state.distributed_type, self.is_fsdp_enabled = DistributedType.FSDP, True
        PartialState().distributed_type = DistributedType.FSDP  # accelerate copies its state from this one
        self.accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, **options | {"cpu_ram_efficient_loading": False}
        )


def steps(kind=SFTTrainer, name="llama", method="full", size=1, capacities=(), **options):
    """Two steps at a global batch of 8. `capacities` are the tokens that fit under each way of recomputing."""
    built, left, measured = model(name), iter(capacities), Budget.capacity
    if method == "lora":  # a sharded run can't try whether its adapter loads, so its base must be on disk
        built.save_pretrained("base")
        torch.distributed.barrier()
        built = type(built).from_pretrained("base")
    sizes = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
    if capacities:
        Budget.capacity = lambda *_: next(left, capacities[-1])
    try:
        return folds.run(kind, built, given=adapter(method), **sizes | options)._replace(trainer=None)
    finally:
        Budget.capacity = measured


def lopsided(kind=SFTTrainer, ranks=2, fails=False, **options):
    """Two steps on 16 rows with weights, whose order gives rank 0 all the long ones."""
    rows = [
        {"input_ids": [9] * 6 + [*range(10 + n, 10 + n + (4 if n // 4 % 2 else 40 + n))], "w": 1 + n % 3}
        for n in range(16)
    ]
    batch = {"per_device_train_batch_size": (2 if options.get("packing") else 8) // ranks}
    built = model()
    given = running_out(built, 70, "backward") if fails else {}
    return folds.run(kind, built, rows, given, **batch | IN_ORDER | options)._replace(trainer=None)


def always_out_of_memory_on_rank_one():
    built = model()
    folds.run(SFTTrainer, built, given=running_out(built, 3 if RANK else 999, "forward"), per_device_train_batch_size=4)


def rows_with_labels(**options):
    """Return the first token of each row that this rank trains on in an epoch of 11."""
    seen, order = [], options.pop("order", None)

    class Watching(SFTTrainer):
        def _get_train_sampler(self, *args):
            return order or super()._get_train_sampler(*args)

        def training_step(self, model, inputs, *args):
            seen.extend(inputs["input_ids"][(inputs["labels"] != -100).any(1), 0].tolist())
            return super().training_step(model, inputs, *args)

    rows = [{"input_ids": [10 + n] * (4 + 9 * n)} for n in range(11)]
    folds.run(Watching, model(), rows, per_device_train_batch_size=4, max_steps=-1, num_train_epochs=1, **options)
    return seen


def first_step_of_a_new_adapter_without_resharding():
    SHIPPED["fsdp_reshard_after_forward"] = False
    given = adapter("lora", init_lora_weights=True)
    moved = folds.run(UnderFsdp, type(model()).from_pretrained("base"), given=given, max_steps=1).moved
    return {part: max(float(v.abs().max()) for k, v in moved.items() if part in k) for part in ("lora_A", "lora_B")}


def with_images(kind=SFTTrainer, rows=range(6), **options):
    """Two steps on all rows. Return the losses and the weights."""
    with contextlib.chdir(tempfile.mkdtemp(dir=".")):  # each rank has copies of the images
        chosen = load_data([sharing_images()[row] for row in rows])
    processor, built = seeing()
    args = config(**folds.SGD | {"use_cpu": not folds.ON_GPU, "bf16": False} | options)
    (trainer := kind(built, args, train_dataset=chosen, processing_class=processor)).train()
    weights = {name.replace("_checkpoint_wrapped_module.", ""): w.detach() for name, w in built.named_parameters()}
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, {name: getattr(weight, "full_tensor", weight.cpu)().cpu() for name, weight in weights.items()}


def stopped_and_unbroken(kind, **options):
    """Return the logged losses of a run that rank 1 stops in its evaluation and that is resumed, and of a whole one."""

    class Signalling(TrainerCallback):
        def on_prediction_step(self, *_, **__):
            if RANK == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    def run(folder, *callbacks, resume=False):
        schedule = {
            "max_steps": 4,
            "logging_steps": 3,
            "eval_strategy": "steps",
            "eval_steps": 2,
            "learning_rate": 1e-2,
        }
        args = config(output_dir=folder, optim="adamw_torch", per_device_train_batch_size=2, **schedule | options)
        rows, tokenizer = dataset(numbered_chats(12)), chatml_tokenizer()
        trainer = kind(tiny_model(tokenizer, "llama"), args, None, rows, rows, tokenizer, callbacks=list(callbacks))
        trainer.train(resume)
        return [[entry.get(key) for key in ("step", "loss", "eval_loss")] for entry in trainer.state.log_history]

    with pytest.raises(Interrupted, match="at step 2 of 4"):
        run("stopped", Signalling())
    return run("stopped", resume=True), run("unbroken")


def with_replay(kind=SFTTrainer, **options):
    """Return the run, and the samples of each step. At a global batch of 8, one rank has a sample more."""
    run, _, samples = replays.replaying(
        replays.model(),
        kind,
        fraction=ODD_FRACTION,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        **options,
    )
    return run._replace(trainer=None), samples


def metrics_during_training(kind=SFTTrainer, size=4):
    trainer = classifiers.judged(kind, per_device_train_batch_size=size, use_cpu=not folds.ON_GPU, bf16=False)
    return classifiers.logged(trainer, "accuracy", "generated_accuracy", "macro_f1")


ODD_FRACTION = 3 / 8
THREE_PACKS = {"packing": True, "max_length": 330, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
JOINED = {"share_prefixes": False, "join_batches": True, "weight_column": "w"}
JOINED |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
LOPSIDED = {
    "plain": {},
    "weights": {"weight_column": "w"},
    "packs": {"weight_column": "w", "packing": True, "packing_strategy": "sequential", "max_length": 130},
}
UNEVEN = [999] if RANK else [1, 1, 54]
# The parts of a name: how the ranks work together, the model, the method, and what is special.
SAME_AS_STOCK = {
    **{f"ddp llama full {size} a batch": partial(steps, size=size) for size in (1, 2, 4)},
    "ddp llama lora uneven": partial(steps, method="lora", capacities=UNEVEN),
    "ddp experts full uneven": partial(steps, name="experts", capacities=UNEVEN),
    "ddp llama full with 4 repeats": partial(steps, size=3, gradient_accumulation_steps=2),
    "ddp llama full with 4 repeats, unfolded": partial(
        steps, size=3, gradient_accumulation_steps=2, share_prefixes=False
    ),
}
UNDER_FSDP = {
    "fsdp llama full even": partial(steps, UnderFsdp),
    "fsdp llama full uneven": partial(steps, UnderFsdp, capacities=UNEVEN),
    "fsdp llama lora uneven": partial(steps, UnderFsdp, method="lora", capacities=UNEVEN),
    "fsdp hybrid full uneven": partial(steps, UnderFsdp, "hybrid", capacities=UNEVEN),
    "fsdp mamba full even": partial(steps, UnderFsdp, "mamba"),
}


def hopeless():
    with pytest.raises((ModelError, ValueError)) as caught:
        always_out_of_memory_on_rank_one()
    return str(caught.value)


def text_among_images_under_fsdp():
    with pytest.raises(ModelError) as caught:
        with_images(UnderFsdp)
    return str(caught.value)


def uncached(scenario, *arguments, **options):
    """So that the sharded model writes its samples itself."""
    datasets.disable_caching()
    return scenario(*arguments, **options)


IN_ORDER = {"train_sampling_strategy": "sequential"}
SCENARIOS = {
    **SAME_AS_STOCK,
    "rebalanced": partial(rows_with_labels, train_sampling_strategy="batch_rebalance"),
    "oversampled": partial(rows_with_labels, order=[*range(11), 0, 1, 2, 3]),
    "hopeless": hopeless,
    # Rank 1 has no image, and then a row that only fills its batch.
    "images": partial(
        with_images, rows=(0, 4, 3), per_device_train_batch_size=1, gradient_accumulation_steps=2, **IN_ORDER
    ),
    "images in packs": partial(with_images, **THREE_PACKS),
    "images in packs, unfolded": partial(with_images, share_prefixes=False, **THREE_PACKS),
    "replay": with_replay,
    "replay, unfolded": partial(with_replay, share_prefixes=False),
    **{f"ddp {name}": partial(lopsided, **options) for name, options in LOPSIDED.items()},
    "out of memory": partial(lopsided, fails=RANK == 0),
    "joined": partial(lopsided, **JOINED),
    "metrics": metrics_during_training,
    **UNDER_FSDP,  # these come last, as accelerate's state is shared
    **{f"fsdp {name}": partial(lopsided, UnderFsdp, **options) for name, options in LOPSIDED.items()},
    "joined under fsdp": partial(lopsided, UnderFsdp, **JOINED),
    "stopped under fsdp": partial(stopped_and_unbroken, UnderFsdp),
    "replay under fsdp": partial(uncached, with_replay, UnderFsdp),
    "replay under fsdp, unfolded": partial(with_replay, UnderFsdp, share_prefixes=False),
    "metrics under fsdp": partial(metrics_during_training, UnderFsdp),
    "new adapter": first_step_of_a_new_adapter_without_resharding,
    "images under fsdp": partial(with_images, UnderFsdp, (0, 1, 3, 5), per_device_train_batch_size=2),
    "text among images under fsdp": text_among_images_under_fsdp,
}

if __name__ == "__main__":
    gc.freeze()  # as in conftest.py
    results, exchanged = {"balanced": set()}, balancing.exchanged
    balancing.exchanged = lambda values: results["balanced"].add(name) or exchanged(values)
    for name, scenario in SCENARIOS.items():
        results[name] = scenario()
    torch.save(results, f"rank{RANK}.pt")
