"""Stores what a release writes, and lists what its manual shows of its surface, for `test_released.py`.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/freeze.py tests/released/COMMIT

With `--surface` in place of the folder, it only rewrites `surface.txt`.

The rows and the template are model-written, and the model is random.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import torch
import trl
from datasets import IterableDataset
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import trl_ext
from trl_ext import errors
from trl_ext.cli import main

SURFACE = Path(__file__).resolve().with_name("surface.txt")
TEMPLATE = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}{{ '<|assistant|>' if add_generation_prompt }}"
DATA = {"assistant_only_loss": True, "packing": True, "max_length": 32, "on_bad_rows": "drop"}
RUN = {"per_device_train_batch_size": 2, "max_steps": 6, "optim": "sgd", "report_to": "none", "disable_tqdm": True}
# The classes of `trl_ext.errors` that reach a caller.
ERRORS = ("DataError", "DataWarning", "Interrupted", "MaskedDataError", "ModelError")
# The manual has these words, but for other things.
NOT_SHOWN = {
    "member of a plan  rows",
    "member of a tally  rows",
    "member of a report  rows_in",
    *(f"attribute of an evaluation  {name}" for name in ("model", "tool_calls", "trained_tokens")),
}


def sources(folder):
    """Each of these is digested in its own way."""
    rows = trl_ext.load_data(folder / "data.jsonl", on_bad_rows="drop")
    return {
        "file": rows,
        "prepared": trl_ext.load_data(folder / "prepared"),
        "stream": rows.to_iterable_dataset(),
        "stream without features": IterableDataset.from_generator(
            lambda rows: iter(rows), gen_kwargs={"rows": tuple(rows)}
        ),
    }


class Recording(trl_ext.SFTTrainer):
    def __init__(self, model, rows, tokenizer=None, **options):
        config = trl_ext.SFTConfig("run", **DATA | RUN | options)
        super().__init__(str(model), config, train_dataset=rows, processing_class=tokenizer)
        self.seen = []

    def training_step(self, model, inputs, *args, **kwargs):
        self.seen.append(" ".join(str(n) for name in ("input_ids", "labels") for n in inputs[name].flatten().tolist()))
        return super().training_step(model, inputs, *args, **kwargs)


def arguments(function):
    """Each with the place in which it may be given, and its default."""
    return [
        " ".join([f"{place if spec.kind is spec.POSITIONAL_OR_KEYWORD else '*'}:", name])
        + ("" if spec.default is spec.empty else f"={spec.default!r}")
        for place, (name, spec) in enumerate(inspect.signature(function).parameters.items())
    ]


def printed(*command):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(command)
    return out.getvalue()


def members(value):
    """What can be read. Adding to a report's counts is the pipeline's business."""
    return [name for name in dir(value) if not name.startswith("_") and name not in ("add", "drop", "record")]


def surface(model, rows):
    """One line for each thing that a program may rely on. What comes unchanged from TRL is TRL's to keep."""
    tokenizer, groups = AutoTokenizer.from_pretrained(model), {"name": trl_ext.__all__}
    for name in trl_ext.__all__:
        value = getattr(trl_ext, name)
        if name not in ("SFTConfig", "SFTTrainer", "DataError"):
            groups[f"argument of {name}"] = arguments(value)
        if inspect.isclass(value):
            groups[f"base of {name}"] = [
                base.__name__
                for base in (ValueError, trl_ext.DataError, trl.SFTConfig, trl.SFTTrainer)
                if issubclass(value, base)
            ]
    for name in ERRORS:
        bases = (ValueError, KeyboardInterrupt, UserWarning, trl_ext.DataError)
        groups[f"base of errors.{name}"] = [base.__name__ for base in bases if issubclass(getattr(errors, name), base)]
    ours = [spec for spec in dataclasses.fields(trl_ext.SFTConfig) if spec.name in trl_ext.SFTConfig.__annotations__]
    groups["config field"] = [f"{spec.name}={spec.default!r}" for spec in ours]
    groups["choice"] = [f"{spec.name}={choice}" for spec in ours for choice in spec.metadata.get("choices", ())]
    stock = trl.TrlParser((trl.ScriptArguments, trl.SFTConfig, trl.ModelConfig, trl.DatasetMixtureConfig))
    for command in re.findall(r"^    (\w+) ", printed("--help"), re.MULTILINE):
        flags = re.findall(r"^  (--[\w-]+)", printed(command, "--help") + printed(command, "--help-all"), re.MULTILINE)
        groups[f"flag of {command}"] = sorted(set(flags) - set(stock._option_string_actions))
    prepared = trl_ext.prepare_dataset(rows, tokenizer, trl_ext.SFTConfig(**DATA))
    report = prepared.report
    evaluation = trl_ext.evaluate(model, rows, samples=1, max_new_tokens=1)
    results = {
        "a prepared split": prepared,
        "a report": report,
        "a tally": report.dropped["bad_row"],
        "a sample": report.samples[0],
        "a plan": trl_ext.plan_packs([1], 1),
        "the collator": trl_ext.DataCollatorForCompletionOnlyLM(":", tokenizer=tokenizer),
    }
    groups |= {f"member of {name}": members(value) for name, value in results.items()}
    groups["attribute of an evaluation"] = members(evaluation)
    groups["key of a saved report"] = list(report.to_dict())
    return sorted(f"{group}  {item}" for group, items in groups.items() for item in items)


def shown_in_the_manual(lines, checkout):
    """The promise covers what the manual shows. Arguments by position need no name there."""
    pages = [checkout / "README.md", *(page for page in checkout.glob("docs/*.md") if page.name != "architecture.md")]
    pages += checkout.glob("notebooks/*.ipynb")
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    code = re.findall(r"```.*?```|`[^`\n]+`|\.\w+", text, re.DOTALL)
    words = set(re.findall(r"\w+", " ".join(code)))
    attributes = set(re.findall(r"\.(\w+)", text)) - {"from_dict"} | {"dataset", "unmatched_rows"}

    def is_shown(line):
        group, item = line.split("  ", 1)
        name = re.search(r"[a-zA-Z]\w*", item)[0]
        if group.startswith("base of errors"):  # the manual promises these as a whole
            return True
        return item[0].isdigit() or name in (attributes if group.startswith("member") else words)

    return [line for line in lines if is_shown(line) and line not in NOT_SHOWN]


def freeze_surface(model, rows):
    lines = shown_in_the_manual(surface(model, rows), Path(trl_ext.__file__).parent.parent)
    SURFACE.write_text("\n".join(lines) + "\n")


def write_model(folder):
    backend = Tokenizer(models.BPE({char: n for n, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|user|>", "<|assistant|>"])
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|end|>", chat_template=TEMPLATE).save_pretrained(
        folder
    )
    torch.manual_seed(0)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    LlamaForCausalLM(LlamaConfig(vocab_size=259, tie_word_embeddings=True, **sizes)).save_pretrained(folder)


def freeze():
    write_model("model")
    rows = [{"question": f"Pier {n}?", "answer": "Go" + " on" * (n * 5 % 7)} for n in range(12)]
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in [*rows, {"question": "Anyone?"}]))
    flags = [f"--{name}={value}" for name, value in DATA.items()]
    printed("prepare", "--model_name_or_path=model", "--dataset_name=data.jsonl", "--output_dir=prepared", *flags)
    runs = {}
    for name, source in sources(Path()).items():
        trainer = Recording("model", source, save_steps=2)
        trainer.train()
        runs[name] = {
            "state": json.loads(Path("run/checkpoint-2/trl_ext_state.json").read_text()),
            "seen": trainer.seen,
        }
        if name == "file":
            shutil.copytree("run/checkpoint-2", "checkpoint-2")
            shutil.copy("run/data_report.json", ".")
    Path("runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    freeze_surface("model", sources(Path())["file"])
    for folder in ("model", "run"):
        shutil.rmtree(folder)


if __name__ == "__main__":
    if sys.argv[1] == "--surface":
        os.chdir(SURFACE.with_name("2f2e370"))  # any stored model and rows will do
        freeze_surface("checkpoint-2", sources(Path())["file"])
    else:
        os.chdir(sys.argv[1])
        freeze()
