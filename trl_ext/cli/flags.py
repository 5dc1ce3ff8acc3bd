"""Each command's own flags, its help, and the answer to a mistyped flag. None of this waits for torch to load."""

import argparse
import difflib
import re
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trl_ext.cli.status import COMMANDS, UsageError

KEY_VARIABLE = "TRL_EXT_SERVER_KEY"
TAKE_TRLS_OPTIONS = ("check", "prepare", "train", "evaluate")

_RUN = {"metavar": "RUN", "help": "The output_dir of a run, one of its checkpoints, or an export."}
_TRUST = {"action": "store_true", "help": "Run the code that comes with the model."}
_OWN: dict[str, dict[str, dict[str, Any]]] = {
    "check": {
        "--rows": {"nargs": "+", "metavar": "ROW", "help": "Show these rows in full, from 0: 3 7, 3,7 or 10-12."},
        "--tflops": {"type": float, "metavar": "RATE", "help": "With --memory_limit, the rate to give the hours at."},
        "--json": {"action": "store_true", "help": "Print the report alone, as JSON."},
        "--html": {"metavar": "FILE", "help": "Also write the report as one self-contained page."},
    },
    "evaluate": {
        "--samples": {"type": int, "default": 32, "metavar": "N", "help": "How many answers to generate (32)."},
        "--max_new_tokens": {"type": int, "metavar": "N", "help": "Room for an answer. Unset, twice its reference."},
        "--compare": {"nargs": "?", "const": "", "metavar": "MODEL", "help": "Also evaluate the base, or this model."},
        "--server": {
            "metavar": "URL",
            "help": f"Check that this OpenAI-compatible server answers as the run does. A key goes in {KEY_VARIABLE}.",
        },
        "--server_model": {"metavar": "NAME", "help": "The model's name on the server. Unset, the only one it has."},
        "--server_timeout": {"type": float, "default": 300, "metavar": "SECONDS", "help": "For each answer (300)."},
        "--json": {"action": "store_true", "help": "Print the result alone, as JSON."},
        "--html": {"metavar": "FILE", "help": "Also write the result, with all its answers, as one page."},
    },
    "export": {
        "run": _RUN,
        "--output_dir": {"metavar": "FOLDER", "help": "A folder that is new or empty. Unset, RUN-export or RUN-gguf."},
        "--format": {"choices": ("transformers", "gguf"), "default": "transformers", "help": "gguf needs --llama_cpp."},
        "--llama_cpp": {"metavar": "FOLDER", "help": "A checkout of llama.cpp, whose converter is run."},
        "--dtype": {"choices": ("float32", "bfloat16", "float16"), "help": "Unset, that of the run's weights."},
        "--base_model": {"metavar": "NAME", "help": "The base to merge into and take files from, if not the run's."},
        "--trust_remote_code": _TRUST,
    },
    "chat": {
        "run": _RUN,
        "--system_prompt": {"metavar": "TEXT", "help": "Unset, the run's."},
        "--image": {
            "action": "append",
            "default": [],
            "metavar": "FILE",
            "help": "Opens each chat. A line `/image FILE` adds one to the next question.",
        },
        "--max_new_tokens": {"type": int, "default": 1024, "metavar": "N", "help": "Room for an answer (1024)."},
        "--temperature": {"type": float, "default": 0, "metavar": "T", "help": "0, the default, is greedy."},
        "--trust_remote_code": _TRUST,
    },
}
_USAGES = {
    **dict.fromkeys(("check", "train"), "%(prog)s MODEL DATA [options]\n       %(prog)s --config FILE [options]"),
    "prepare": "%(prog)s [--config FILE] [options]",
    "evaluate": "%(prog)s RUN [DATA] [options]",
}
# What people set. Each is an option of TRL's, of `SFTConfig` or of `RunArguments`.
MAIN_OPTIONS = {
    "the model and the data": {
        "model_name_or_path NAME": "A Hub name or a folder.",
        "dataset_name NAME": "A file, folder, glob, prepared folder or Hub name.",
        "dataset_columns A=B": "Renames columns: Query=question,Reply=answer.",
        "ignore_columns NAME": "Columns that are not read.",
        "system_prompt TEXT": "Opens each conversation that has none.",
        "chat_template_path NAME": "One of TRL's templates, such as qwen2_5; a .jinja file; or another model.",
        "processor_init_kwargs JSON": "For images, the processor's settings, such as the size that it scales to.",
        "eval_fraction SHARE": "Hold out this part of the rows.",
        "eval_dataset_name NAME": "Evaluate on this data instead.",
        "assistant_only_loss BOOL": "Train only the answers, as it does unset.",
        "max_length N": "The most tokens in an example or a pack. Unset, nothing is cut.",
        "overlong_strategy NAME": "truncate, drop, error, split or split_turns.",
        "packing BOOL": "Put several examples in each row.",
        "on_bad_rows NAME": "error or drop.",
        "max_masked_fraction SHARE": "Stop if more of the rows than this have nothing to train.",
        "output_dir FOLDER": "Where the result is written.",
    },
    "training": {
        "use_peft BOOL": "Train a LoRA adapter instead of all weights.",
        "lora_r N": "The adapter's rank.",
        "lora_alpha N": "The adapter's scale, times its rank.",
        "lora_target_modules NAME": "The layers that it adapts, or all-linear.",
        "load_in_4bit BOOL": "Quantize the frozen base (QLoRA).",
        "dtype NAME": "Of the weights: float32, bfloat16 or float16.",
        "learning_rate RATE": "The peak learning rate.",
        "num_train_epochs N": "Passes over the data.",
        "max_steps N": "Updates in all, in place of epochs.",
        "per_device_train_batch_size N": "Rows in a batch on each device.",
        "gradient_accumulation_steps N": "Batches in an update.",
        "memory_limit SIZE": "What one process may use, such as 24GiB. `check` says whether the run fits.",
        "num_processes N": "Unset, one a GPU.",
        "resume_from_checkpoint FOLDER": "Or true for the last complete one, or false to start anew.",
    },
}
# What ms-swift, axolotl, unsloth and everyday speech call our options.
_PEERS_NAMES = {
    **dict.fromkeys(("loss_scale", "train_on_inputs", "train_on_responses_only"), "assistant_only_loss"),
    **dict.fromkeys(("sequence_len", "max_seq_length"), "max_length"),
    **dict.fromkeys(("truncation_strategy", "excess_length_strategy"), "overlong_strategy"),
    **dict.fromkeys(("columns", "field_messages"), "dataset_columns"),
    **dict.fromkeys(("split_dataset_ratio", "val_set_size"), "eval_fraction"),
    **dict.fromkeys(("model", "base_model"), "model_name_or_path"),
    **dict.fromkeys(("val_dataset", "test_datasets"), "eval_dataset_name"),
    **dict.fromkeys(("data", "dataset", "train_file"), "dataset_name"),
    **dict.fromkeys(("epochs", "num_epochs"), "num_train_epochs"),
    **dict.fromkeys(("batch_size", "micro_batch_size"), "per_device_train_batch_size"),
    **dict.fromkeys(("out", "output"), "output_dir"),
    **dict.fromkeys(("template", "chat_template"), "chat_template_path"),
    "lr": "learning_rate",
    "lora": "use_peft",
    "qlora": "load_in_4bit",
    "roles_to_train": "train_on_turns",
    "message_field_training": "`weight` on a message",
    "train_on_eos": "assistant_only_loss, which always trains the stop token",
    "instruction_part": "instruction_template",
    "response_part": "response_template",
    "min_sample_len": "min_tokens",
    "sample_packing": "packing",
    "sample_packing_sequentially": "packing_strategy: sequential",
    "dataset_prepared_path": "`trl-ext prepare`",
    "lora_rank": "lora_r",
}
# Where the dataclasses of all options are written.
_OPTION_FILES = {
    "transformers": ["training_args.py"],
    "trl": ["trainer/base_config.py", "trainer/sft_config.py", "trainer/model_config.py", "scripts/utils.py"],
    "trl_ext": ["config.py", "cli/options.py"],
}


def own_parser(command: str) -> argparse.ArgumentParser:
    """Return the parser of the flags that only this command has."""
    parser = argparse.ArgumentParser(
        prog=f"trl-ext {command}",
        usage=_USAGES.get(command),
        description=COMMANDS[command],
        add_help=command not in TAKE_TRLS_OPTIONS,
        allow_abbrev=False,
    )
    if command in TAKE_TRLS_OPTIONS:
        parser.epilog = "Every option of `trl sft` works too; --help-all lists them."
        parser.add_argument("--config", metavar="FILE", help="A YAML file of options. Flags override it.")
    for flag, options in _OWN.get(command, {}).items():
        parser.add_argument(flag, **options)
    return parser


def answer_at_once(command: str, arguments: list[str]) -> None:
    """Print the help, or refuse flags that are certainly wrong."""
    parser = own_parser(command)
    if command not in TAKE_TRLS_OPTIONS:
        parser.parse_args(arguments)
    elif "--help" in arguments or "-h" in arguments:
        for title, options in list(MAIN_OPTIONS.items())[: 2 if command in ("train", "check") else 1]:
            group = parser.add_argument_group(title)
            for option, text in options.items():
                group.add_argument(f"--{option.split()[0]}", metavar=option.split()[1], help=text)
        parser.print_help()
        raise SystemExit(0)
    elif "--help-all" not in arguments and (known := option_names()):
        flags = [word for word in parser.parse_known_args(arguments)[1] if re.fullmatch(r"--\w\S*", word)]
        unknown = [flag for flag in flags if {_plain(flag), _plain(flag).removeprefix("no_")}.isdisjoint(known)]
        refuse_unknown(unknown, [*known, *(flag.lstrip("-") for flag in _OWN.get(command, ())), "config"], "option")


def option_names() -> list[str]:
    """Read the options' names from their source, as importing it takes seconds. Return none if a file has moved."""
    homes = {package: Path(getattr(find_spec(package), "origin", None) or "").parent for package in _OPTION_FILES}
    try:
        texts = [(homes[package] / file).read_bytes() for package, files in _OPTION_FILES.items() for file in files]
    except OSError:
        return []
    return [name.decode() for text in texts for name in re.findall(rb"^    ([a-z]\w*): .* = ", text, re.MULTILINE)]


def _plain(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("-", "_")


def refuse_unknown(names: list[str], known: Collection[str], what: str) -> None:
    problems = []
    for name in names:
        plain = _plain(name)
        close = [_PEERS_NAMES[plain]] if plain in _PEERS_NAMES else difflib.get_close_matches(plain, known, 1)
        if close and name.startswith("-") and close[0].isidentifier():
            close = [f"--{close[0]}"]
        problems.append(f"Unknown {what}: {name}." + (f" Did you mean {close[0]}?" if close else " See --help-all."))
    if problems:
        raise UsageError("\n".join(problems))
