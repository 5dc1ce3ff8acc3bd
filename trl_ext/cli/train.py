"""`trl-ext train`."""

from pathlib import Path

from trl import get_peft_config, get_quantization_config

from trl_ext.cli.local import is_local
from trl_ext.cli.options import Options, parse
from trl_ext.cli.sources import load_splits
from trl_ext.cli.status import PASSED, UsageError, usage_errors
from trl_ext.report import facts, headline
from trl_ext.support import failing_together, group_kept_alive
from trl_ext.training import TRAINER_STATE_FILE, SFTTrainer, last_complete_checkpoint


def run(arguments: list[str]) -> int:
    options = parse("train", arguments)
    with group_kept_alive():
        _train(options)
    return PASSED


def _train(options: Options) -> None:
    config, model = options.config, options.model
    with usage_errors(), failing_together():
        checkpoint = _checkpoint(config.resume_from_checkpoint, config.output_dir)
    splits = load_splits(options)
    loading = {"revision": model.model_revision, "attn_implementation": model.attn_implementation, "dtype": model.dtype}
    config.model_init_kwargs = loading | (config.model_init_kwargs or {})
    with usage_errors():
        trainer = SFTTrainer(
            model.model_name_or_path,
            config,
            train_dataset=splits["train"],
            eval_dataset=splits.get("eval"),
            peft_config=get_peft_config(model),
            quantization_config=get_quantization_config(model),
        )
    say = trainer.accelerator.print
    for report in trainer.data_reports.values():
        say(headline(report), *(f"  {label}: {value}" for label, value in facts(report)), sep="\n")

    trainer.train(checkpoint)
    if "eval" in splits and config.eval_strategy == "no":
        trainer.evaluate()
    trainer.save_model(config.output_dir)
    trainer.save_state()
    say(f"Saved the model in {config.output_dir}")
    if config.push_to_hub:
        # A file's path is no dataset id, and the Hub rejects a model card that gives it as one.
        name = options.script.dataset_name
        trainer.push_to_hub(dataset_name=None if not name or is_local(name) else name)
    trainer.end()


def _checkpoint(option: str | bool | None, output_dir: str) -> str | None:
    if not option or str(option).lower() == "false":
        return None
    if str(option).lower() == "true":
        return last_complete_checkpoint(output_dir)
    if not Path(str(option), TRAINER_STATE_FILE).is_file():
        raise UsageError(
            f"resume_from_checkpoint: {option} has no {TRAINER_STATE_FILE}. Name a complete checkpoint, or give true."
        )
    return str(option)
