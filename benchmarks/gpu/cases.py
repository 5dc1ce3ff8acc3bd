"""Each case yields its parts, with their figures. One that is a check has `passes`."""

import gc
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise, product

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from torch import Tensor, nn
from transformers import TrainerCallback
from trl.trainer.utils import add_fused_lm_head

import trl_ext
from benchmarks.gpu.shapes import byte_tokenizer, random_model, random_rows
from trl_ext.errors import DataWarning
from trl_ext.fold import head

Figures = dict[str, object]
Parts = Iterator[tuple[str, Figures]]
_SIDES = {"stock": (trl.SFTTrainer, trl.SFTConfig), "ours": (trl_ext.SFTTrainer, trl_ext.SFTConfig)}
_BATCH, _WARM_UP = 8, 2


def _attempted(work: Callable[[], Figures]) -> Figures:
    """Return its figures and its peak of memory, or its error."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    try:
        return work() | {"peak_bytes": torch.cuda.max_memory_allocated()}
    except Exception:
        return {"passes": False, "error": traceback.format_exc()[-2000:]}


class _Watch(TrainerCallback):
    def __init__(self, *, keeps_gradients: bool) -> None:
        self.keeps_gradients, self.gradients, self.times = keeps_gradients, torch.zeros(0), []

    def on_pre_optimizer_step(self, *_: object, model: nn.Module, **__: object) -> None:
        if self.keeps_gradients:
            self.gradients = torch.cat(
                [each.grad.flatten().float() for each in model.parameters() if each.requires_grad]
            )

    def on_step_end(self, *_: object, **__: object) -> None:
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())


def _train(
    side: str, size: str, method: str, rows: Dataset, watch: _Watch, **options: object
) -> tuple[float, list[str]]:
    """Return the loss, and our warnings, which would say that a part of our step is off."""
    trainer, config = _SIDES[side]
    model = random_model(size, torch.bfloat16 if method == "lora" and options.get("bf16", True) else torch.float32)
    lora = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    fixed = {"report_to": "none", "save_strategy": "no", "max_length": None, "per_device_train_batch_size": _BATCH}
    args = config(side, **fixed | {"bf16": True, "disable_tqdm": True} | options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        given = {"callbacks": [watch], "peft_config": lora if method == "lora" else None}
        loss = (
            trainer(model, args, train_dataset=rows, processing_class=byte_tokenizer(), **given).train().training_loss
        )
    said = (str(each.message) for each in caught if each.category is DataWarning)
    return loss, [text for text in said if "slower" in text or "sharing is off" in text]


def exactness(_: str, is_small: bool) -> Parts:
    """Our gradient in bfloat16 must be about as close to stock's in float32 as stock's own in bfloat16 is."""
    size, rows = (
        ("tiny", random_rows(_BATCH, 12, 10, 512)) if is_small else ("0.5B", random_rows(_BATCH, 150, 100, 9000))
    )

    def compare(method: str) -> Figures:
        def gradients(side: str, **options: object) -> tuple[Tensor, float, list[str]]:
            watch = _Watch(keeps_gradients=True)
            found = _train(side, size, method, rows, watch, max_steps=1, max_grad_norm=0, **options)
            return watch.gradients, *found

        exact, loss, _ = gradients("stock", bf16=False)
        runs = {
            "stock": ("stock", {}),
            "ours": ("ours", {}),
            "ours, packed": ("ours", {"packing": True, "max_length": 2048}),
        }
        errors, losses, said = {}, {"stock in float32": loss}, []
        for name, (side, options) in runs.items():
            found, losses[name], more = gradients(side, **options)
            errors[name], said = float((found - exact).norm() / exact.norm()), said + more
        is_close = all(error <= 2 * errors["stock"] for error in errors.values())
        is_close &= all(abs(other - loss) < 0.01 * loss for other in losses.values())
        return {"passes": is_close and not said, "gradient_errors": errors, "losses": losses, "warnings": said}

    for method in ("lora", "full"):
        yield method, _attempted(partial(compare, method))


def times(size: str, is_small: bool) -> Parts:
    """Time an optimizer step of each trainer at its defaults, on rows without and with a long system prompt."""
    steps, scale = (_WARM_UP + 1, 40) if is_small else (_WARM_UP + 6, 1)

    def measure(side: str, method: str, rows: Dataset) -> Figures:
        watch = _Watch(keeps_gradients=False)
        _, said = _train(side, "tiny" if is_small else size, method, rows, watch, max_steps=steps)
        seconds = statistics.mean(after - before for before, after in pairwise(watch.times[_WARM_UP - 1 :]))
        return {"seconds": seconds, "warnings": said}

    for method, prefix in product(("lora", "full") if size == "0.5B" else ("lora",), (0, 800)):
        rows = random_rows(steps * _BATCH, 400 // scale, prefix // scale, 512 if is_small else 150_000)
        sides = {side: _attempted(partial(measure, side, method, rows)) for side in _SIDES}
        yield f"{method}, a shared prefix of {prefix}", _beside(sides)


def _beside(sides: dict[str, Figures]) -> Figures:
    if any("error" in side for side in sides.values()):
        return sides | {"passes": "error" not in sides["ours"]}
    ratios = {f"{name}_ratio": sides["ours"][name] / sides["stock"][name] for name in ("seconds", "peak_bytes")}
    return sides | ratios


def lm_head(_: str, is_small: bool) -> Parts:
    """Time the forward and backward pass of a model without layers, through our LM head and through TRL's."""

    def measure(side: str, size: str, is_trained: bool) -> Figures:
        changes = {"num_hidden_layers": 0, "tie_word_embeddings": False}
        model = random_model(size, torch.float32 if is_trained else torch.bfloat16, **changes).requires_grad_(False)
        layer, ids = model.lm_head.requires_grad_(is_trained), torch.randint(500, (1, 65 if is_small else 4097)).cuda()
        model.model.norm.requires_grad_(True)
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
        seconds = []
        for _ in range(_WARM_UP + 3):
            start = time.perf_counter()
            with torch.autocast("cuda", torch.bfloat16):
                if side == "stock":
                    loss = -model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs.sum()
                else:
                    hidden, tile = model.model(input_ids=ids)[0][0, :-1], head.tile_rows(layer, "cuda")
                    loss = head.score(layer, hidden, ids[0, 1:], torch.ones(len(hidden), device="cuda"), tile).loss
            loss.backward()
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
        return {"seconds": statistics.median(seconds[_WARM_UP:]), "loss": float(loss.detach())}

    for size, is_trained in product(("tiny",) if is_small else ("0.5B", "7B"), (False, True)):
        sides = {side: _attempted(partial(measure, side, size, is_trained)) for side in _SIDES}
        losses = [side["loss"] for side in sides.values() if "loss" in side]
        check = {"passes": max(losses) < 1.01 * min(losses)} if len(losses) == 2 else {}
        yield f"{size}, {'trained' if is_trained else 'frozen'}", _beside(sides) | check


def command(family: str, is_small: bool) -> Parts:
    """The two-argument form, then the export, which refuses a model that isn't the trained one, and predictions."""

    def through_export() -> Figures:
        model = random_model("tiny" if is_small else "modest", torch.bfloat16, family, initializer_range=0.1)
        model.save_pretrained("base"), byte_tokenizer().save_pretrained("base")
        rows = [{"question": f"{word * 3} {n}", "answer": word.title()} for n in range(16) for word in ("fare", "dog")]
        options = {"max_steps": 3, "replay_fraction": 0} if is_small else {"max_steps": 30}
        run = trl_ext.train("base", rows, output_dir="run", **options)
        first, *_, last = (entry["eval_loss"] for entry in run.log_history if "eval_loss" in entry)
        remarks = trl_ext.export(run, "export")
        exported = trl_ext.evaluate("export", samples=0).eval_loss
        predictions = [row["prediction"] for row in trl_ext.predict("export", rows[:2])]
        passes = last < first and abs(exported - last) < 0.1 * (first - last) + 0.02
        return {"passes": passes, "losses": [first, last, exported], "export": remarks, "predictions": predictions}

    yield "through export", _attempted(through_export)


KINDS = {"exactness": exactness, "time": times, "lm": lm_head, "command": command}
