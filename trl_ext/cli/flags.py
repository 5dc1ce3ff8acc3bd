"""Each command's own flags, its help, and the answer to a mistyped flag. None of this waits for torch to load."""

import argparse
from typing import Any

from trl_ext.option_names import PEERS_NAMES, plain_name, refuse_unknown

COMMANDS = {
    "check": "Show what would be trained. Needs the tokenizer, but no weights and no GPU.",
    "prepare": "Tokenize and pack once, into --output_dir, for `train` to take as --dataset_name.",
    "train": "Fine-tune a model, on all visible GPUs. Given MODEL DATA, it chooses each option that isn't set.",
    "evaluate": "Score a model, an adapter or a checkpoint on the held-out rows, and judge its answers.",
    "predict": "Let a run or an export answer each row of a file, and write the rows with their predictions.",
    "chat": "Talk to a run or an export. Each line of a piped input is a question of its own.",
    "export": "Write a run as a plain transformers model or as GGUF, and check it against the run.",
}
PASSED, FAILED, USAGE_ERROR = 0, 1, 2
TAKE_TRLS_OPTIONS = ("check", "prepare", "train", "evaluate")

_RUN = {"metavar": "RUN", "help": "The output_dir of a run, one of its checkpoints, or an export."}
_TRUST = {"action": "store_true", "help": "Run the code that comes with the model."}
_ROOM = {"type": int, "metavar": "N", "help": "Room for an answer. Unset, twice the longest that is known."}
_OF_A_SERVER: dict[str, dict[str, Any]] = {
    "--server_model": {"metavar": "NAME", "help": "The model's name on the server. Unset, the only one it has."},
    "--server_timeout": {"type": float, "default": 300, "metavar": "SECONDS", "help": "For each answer (300)."},
}
_OWN: dict[str, dict[str, dict[str, Any]]] = {
    "check": {
        "--rows": {"nargs": "+", "metavar": "ROW", "help": "Show these rows in full, from 0: 3 7, 3,7 or 10-12."},
        "--tflops": {
            "type": float,
            "metavar": "RATE",
            "help": "With --memory_limit, the TFLOP/s to give the hours at.",
        },
        "--json": {"action": "store_true", "help": "Print the report alone, as JSON."},
        "--html": {"metavar": "FILE", "help": "Also write the report as one self-contained page."},
    },
    "evaluate": {
        "--samples": {"type": int, "metavar": "N", "help": "The most answers to generate (1,000)."},
        "--max_new_tokens": _ROOM,
        "--compare": {"nargs": "*", "metavar": "MODEL", "help": "Also evaluate the base, or these runs or models."},
        "--suspects": {
            "metavar": "FILE",
            "help": "Rank the training rows by how likely they are wrong, into a CSV file.",
        },
        "--server": {
            "metavar": "URL",
            "help": "Check that this OpenAI-compatible server answers as the run does. TRL_EXT_SERVER_KEY has its key.",
        },
        **_OF_A_SERVER,
        "--json": {"action": "store_true", "help": "Print the result alone, as JSON."},
        "--html": {"metavar": "FILE", "help": "Also write the result, with all its answers, as one page."},
    },
    "predict": {
        "run": _RUN,
        "data": {"metavar": "DATA", "help": "A file, a folder or a glob, with the run's columns. It needs no answers."},
        "--output": {"required": True, "metavar": "FILE", "help": "A new .csv, .tsv, .jsonl or .parquet file."},
        "--prompt": {
            "metavar": "TEMPLATE",
            "help": 'The columns that make the prompt, as in "{text}". Unset, the run\'s.',
        },
        "--metric": {
            "metavar": "KIND",
            "help": "classes chooses among the run's classes, and text lets it write freely.",
        },
        "--max_new_tokens": _ROOM,
        "--on_bad_rows": {
            "choices": ("error", "drop"),
            "default": "error",
            "help": "drop leaves such a row unanswered.",
        },
        "--dataset_encoding": {
            "dest": "encoding",
            "metavar": "NAME",
            "help": "The encoding of text files, if not guessed rightly.",
        },
        "--image_folder": {"metavar": "FOLDER", "help": "Where images' paths start, if not at the file."},
        "--memory_limit": {"metavar": "SIZE", "help": "What the process may use, such as 8GiB."},
        "--server": {"metavar": "URL", "help": "Ask this OpenAI-compatible server. TRL_EXT_SERVER_KEY has its key."},
        **_OF_A_SERVER,
        "--trust_remote_code": _TRUST,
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
        "prompt TEMPLATE": 'The columns that make the prompt, as in "{passage}\\n\\n{question}".',
        "answer TEMPLATE": 'And those of the answer, as in "{answer}". --system and --reasoning are alike.',
        "dataset_columns A=B": "Renames columns: Query=question,Reply=answer.",
        "ignore_columns NAME": "Columns that are not read.",
        "system_prompt TEXT": "Opens each conversation that has none.",
        "chat_template_path NAME": "One of TRL's templates, such as qwen2_5; a .jinja file; or another model.",
        "chat_template_kwargs JSON": "The template's options, such as enable_thinking.",
        "image_folder FOLDER": "Where images' paths start, if not at the file or the working directory.",
        "processor_init_kwargs JSON": "For images, the processor's settings, such as the size that it scales to.",
        "eval_fraction SHARE": "Hold out this part of the rows.",
        "eval_dataset_name NAME": "Evaluate on this data instead.",
        "metric KIND": "How answers are judged: classes, json, tool_calls, number, text, or FILE.py:FUNCTION.",
        "assistant_only_loss BOOL": "Train only the answers. That is the default.",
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
        "lora_alpha N": "The adapter's output is scaled by alpha / r.",
        "lora_target_modules NAME": "The layers that it adapts, or all-linear.",
        "load_in_4bit BOOL": "Quantize the frozen base (QLoRA).",
        "dtype NAME": "Of the weights: float32, bfloat16 or float16.",
        "learning_rate RATE": "The peak learning rate.",
        "replay_fraction SHARE": "Keep the model as it was on unrelated prompts. 0 changes it everywhere.",
        "num_train_epochs N": "Epochs.",
        "max_steps N": "Optimizer steps in all, in place of epochs.",
        "per_device_train_batch_size N": "Rows in a batch on each device.",
        "gradient_accumulation_steps N": "Batches in an optimizer step.",
        "memory_limit SIZE": "What one process may use, such as 24GiB. `check` says whether the run fits.",
        "num_processes N": "Unset, one for each GPU.",
        "resume_from_checkpoint FOLDER": "Or true for the last complete one, or false to start anew.",
    },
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
    """Print the help, or refuse flags that only other tools have."""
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
    elif "--help-all" not in arguments:
        flags = [word for word in parser.parse_known_args(arguments)[1] if word.startswith("--")]
        refuse_unknown([flag for flag in flags if plain_name(flag) in PEERS_NAMES], (), "option")
