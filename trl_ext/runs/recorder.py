"""What a run saves beside the weights, so that the model which is loaded later is the one that was trained."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import trl
from torch import nn

from trl_ext.config import SFTConfig, without_secrets
from trl_ext.core import Tokenizer, failing_together, from_every_rank, is_main_process, is_peft_model
from trl_ext.errors import ModelError, warn
from trl_ext.images import Vision
from trl_ext.model import (
    PUSHING_FIX,
    Fingerprint,
    Logits,
    ModelRecord,
    Trial,
    commit_of,
    init_changes_base,
    point_adapter_at,
    repair_config,
    save_base,
    why_base_differs,
    writing_weights,
)
from trl_ext.runs.ownership import is_model_card
from trl_ext.runs.run import BASE_FOLDER, Run

_HUB_NAME = r"(\w[\w.-]*/)?\w[\w.-]*"


class _Secret(str):
    """A token that is used as any text, and pickled as None, as in `training_args.bin`."""

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()

    def __deepcopy__(self, memo: object) -> "_Secret":
        return self


def hide_secrets(config: trl.SFTConfig) -> None:
    """Keep the Hub's tokens out of all that is made of the config."""
    if isinstance(config.hub_token, str):
        config.hub_token = _Secret(config.hub_token)
    if options := config.model_init_kwargs:
        # TRL's own config would show them to the loggers. The model is loaded, so they can go.
        secrets = options.keys() - without_secrets(options) if isinstance(config, SFTConfig) else ()
        kept = {name: _Secret(options[name]) if isinstance(options[name], str) else options[name] for name in secrets}
        config.model_init_kwargs = without_secrets(options) | kept


class Recorder:
    """Records the model in memory at each save, and saves an adapter's base where its name wouldn't give it again."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Tokenizer,
        config: trl.SFTConfig,
        vision: Vision | None,
        *,
        was_given_loaded: bool,
        can_run: bool,
    ) -> None:
        self.config, self.tokenizer, self._was_given_loaded = config, tokenizer, was_given_loaded
        # These are noted now, as the branch may move on and the script may change its folder before a save.
        self._start, name, loading = Path.cwd(), model.config.name_or_path, config.model_init_kwargs or {}
        adapter = model.active_peft_config if is_peft_model(model) else None
        revision = (adapter and adapter.revision) or loading.get("revision")
        self._is_base_local = bool(name) and (Path(name).is_dir() or not re.fullmatch(_HUB_NAME, name))
        self._revision = commit_of(name, revision, loading.get("cache_dir")) or revision
        if adapter and not (was_given_loaded or self._is_base_local):
            adapter.revision = self._revision  # for PEFT's own loaders
        self._trial = Trial.of(model, tokenizer, vision)
        self._untrained = self._logits(model, None) if can_run else None
        self._base_problem: str | None = None
        self._has_checked_base = False

    def _logits(self, model: nn.Module, wrapper: nn.Module | None) -> Logits | None:
        # As for a model that needs an image. One that can't run at all fails on its first batch.
        with suppress(ValueError, TypeError, IndexError, AttributeError, RuntimeError):
            return self._trial.run(model, wrapper, None if wrapper is None else self.config.device)
        return None

    def began_as(self, checkpoint: Run) -> bool:
        """Whether the checkpoint's run began with this model, as far as that is known."""
        record = checkpoint.record
        if not (record and record.fingerprint and record.fingerprint.untrained and self._untrained):
            return True
        return Fingerprint(self._trial, record.fingerprint.untrained, None).mismatch(self._untrained) is None

    def check_base(self, model: nn.Module, *, is_sharded: bool) -> None:
        """Find out whether the adapter's base must be saved with it. Every rank must call this."""
        problem = None
        if is_peft_model(model) and is_main_process():
            problem = why_base_differs(model, self._revision, was_given_loaded=self._was_given_loaded)
        self._base_problem, self._has_checked_base = from_every_rank(problem)[0], True
        if self._base_problem and is_sharded:
            raise ModelError(
                f"The adapter would not load as it is trained, as {self._base_problem}. Save the base with "
                "save_pretrained, and train a plainly initialized adapter on that folder."
            )
        if self._base_problem and self.config.push_to_hub:
            raise ModelError(
                f"push_to_hub would have to upload the whole base with the adapter, as {self._base_problem}. Unset "
                f"push_to_hub. {PUSHING_FIX}"
            )

    @contextmanager
    def saving(
        self, model: nn.Module, run: Run, home: Run, *, wrapper: nn.Module | None, can_run: bool
    ) -> Iterator[None]:
        """Write the record, and the base into `home` if need be, and then let the block save the model.

        The record comes first, so that no model lacks it. Every rank must enter the block.
        """
        if wrapper is None and not (self._has_checked_base and is_peft_model(model)):  # it may be merged by now
            self.check_base(model, is_sharded=False)
        repair_config(model)
        logits = self._logits(model, wrapper) if can_run else None
        record = ModelRecord.of(model, logits and Fingerprint(self._trial, logits, self._untrained), self._revision)
        starts = [str(self._start)]
        with suppress(ValueError):  # on another drive
            starts.append(os.path.relpath(self._start, run.folder.resolve()))
        record = replace(record, is_base_local=self._is_base_local, started_in=starts)
        base = home.folder / BASE_FOLDER
        saves_base = self.config.should_save and self._base_problem
        if saves_base:
            record = record.with_own_base(base, run.folder, is_residual=init_changes_base(model))
        with failing_together(), writing_weights(run.folder):
            if saves_base and not base.is_dir():
                save_base(model, base)
                warn(f"The adapter's base is saved in {base}, as {self._base_problem}.")
            if self.config.should_save:
                run.write_record(record)
        card = run.folder / "README.md"
        own_card = card.read_bytes() if self.config.should_save and card.is_file() and not is_model_card(card) else None
        with writing_weights(run.folder):
            yield
            if own_card is not None:  # PEFT writes its metadata, with the base's path, into the user's README too
                card.write_bytes(own_card)
            if saves_base:
                point_adapter_at(base, run.folder)
