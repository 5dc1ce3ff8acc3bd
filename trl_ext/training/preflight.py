"""The checks on the model and on the output folder that come before step 1."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import trl
from accelerate.utils import is_peft_model
from datasets import Dataset

from trl_ext.errors import ModelError, warn
from trl_ext.pipeline import Prepared
from trl_ext.support import failing_together, numbered, read_batches
from trl_ext.tokenizer import tokenizer_of
from trl_ext.training import token_rows
from trl_ext.training.model_guard import Capacity, require_finite, require_trainable
from trl_ext.training.saving import obstacle_to_saving, repair_generation_config, stale_files


def teach_unlearned_tokens(trainer: trl.SFTTrainer, prepared: Prepared | None, new_tokens: list[int]) -> str | None:
    """Let the adapter train the rows of new tokens and of unlearned ones. Returns what there is to say of that."""
    model, tokenizer = trainer.model, tokenizer_of(trainer.processing_class)
    if not is_peft_model(model):
        return None
    token_rows.fit_for_trl(model)
    if prepared is None or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:
        return None
    added = pa.array(list(getattr(tokenizer, "added_tokens_decoder", ())), pa.int32())
    is_table = isinstance(prepared.dataset, Dataset)
    tables = [prepared.dataset.data.table] if is_table else [table for table, _ in prepared._examples()]

    def added_in(column: str) -> set[int]:
        values = (chunk.flatten() for table in tables for chunk in table[column].chunks)
        return {id_ for ids in values for id_ in ids.filter(pc.is_in(ids, added)).unique().to_pylist()}

    stuck = token_rows.unlearned(model, added_in("labels"))
    ids = sorted({*stuck, *(added_in("input_ids").intersection(new_tokens) if new_tokens else ())})
    if not ids:
        return None
    listed = ", ".join(map(repr, tokenizer.convert_ids_to_tokens(ids[:10]))) + ", ..." * (len(ids) > 10)
    names = f"The base model never learned {listed}"
    is_wanted = getattr(trainer.args, "train_unlearned_tokens", True)
    if not is_wanted or trainer.optimizer is not None or not token_rows.can_take_rows(model):
        fix = "Name them in the adapter's trainable_token_indices." if is_wanted else "train_unlearned_tokens is off."
        return (
            f"{names}, and the adapter doesn't reach those rows, so the model may never write them. {fix}"
            if stuck
            else None
        )
    token_rows.train_rows(model, ids)
    return f"{names}, so those rows of its embedding are trained too. train_unlearned_tokens=False turns that off."


def require_data_fits(capacity: Capacity, split: str, dataset: object, prepared: Prepared | None) -> None:
    """Of a stream, its first rows. The source row is only looked for once something is wrong."""
    if isinstance(dataset, Dataset) and "input_ids" in dataset.features and dataset.format["type"] != "custom":
        columns = [name for name in ("input_ids", "labels", "seq_lengths") if name in dataset.features]
        batches = numbered(read_batches(dataset, columns))
        try:
            capacity.require_fit(
                split, ((batch, [f"row {first + n}" for n in range(len(batch))]) for batch, first in batches)
            )
        except ModelError:
            capacity.require_fit(split, prepared._examples() if prepared else ())
            raise
    elif prepared:
        capacity.require_fit(split, prepared._examples())


def check_model(trainer: trl.SFTTrainer, *, will_save: bool) -> None:
    model, args = trainer.model, trainer.args
    require_trainable(model)
    require_finite(model, "Before step 1")
    repair_generation_config(model)
    with failing_together():
        if args.should_save and (obstacle := obstacle_to_saving(model, trainer.processing_class, args)):
            saves_checkpoints = args.save_strategy != "no" and obstacle != stale_files(
                Path(args.output_dir), model, trainer.processing_class
            )
            if will_save or saves_checkpoints:
                raise ModelError(obstacle)
            warn(obstacle)  # the caller may save elsewhere, or not at all
