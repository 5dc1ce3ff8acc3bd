"""Answer an unknown option with the one that was probably meant. This loads nothing heavy."""

import difflib
from collections.abc import Collection, Iterable

from trl_ext.errors import UsageError

# What ms-swift, axolotl, unsloth and everyday speech call our options.
PEERS_NAMES = {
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
    **dict.fromkeys(("args", "config"), "to give each of the config's options by itself"),
    "peft_config": "lora_r, lora_alpha, lora_target_modules and the like",
    "eval_dataset": "eval_dataset_name, or in Python a DatasetDict of 'train' and 'test' as the data",
    "replay": "replay_fraction",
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


def plain_name(flag: str) -> str:
    return flag.lstrip("-").partition("=")[0].replace("-", "_")


def refuse_unknown(names: Iterable[str], known: Collection[str], what: str) -> None:
    problems = []
    for name in names:
        plain = plain_name(name)
        close = [PEERS_NAMES[plain]] if plain in PEERS_NAMES else difflib.get_close_matches(plain, known, 1)
        if close and name.startswith("-") and close[0].isidentifier():
            close = [f"--{close[0]}"]
        hint = f"Did you mean {close[0]}?" if close else "See `trl-ext train --help-all`."
        problems.append(f"Unknown {what}: {name}. {hint}")
    if problems:
        raise UsageError("\n".join(problems))
