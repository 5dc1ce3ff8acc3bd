"""What a run saves beside the weights, so that the model which is loaded later is the one that was trained."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import trl
from torch import nn

from trl_ext.config import SFTConfig, without_secrets
from trl_ext.core import Tokenizer, failing_together, from_every_rank, is_main_process, is_peft_model
from trl_ext.errors import ModelError, warn
from trl_ext.images import Vision
from trl_ext.model import (
    BASE_FOLDER,
    Fingerprint,
    Logits,
    ModelRecord,
    Trial,
    init_changes_base,
    point_adapter_at,
    repair_config,
    save_base,
    why_base_differs,
    writing_weights,
)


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
        self._revision = (config.model_init_kwargs or {}).get("revision")
        self._trial = Trial.of(model, tokenizer, vision)
        self._untrained = self._logits(model, None) if can_run else None
        self._base_problem: str | None = None
        self._has_checked_base = False

    def _logits(self, model: nn.Module, wrapper: nn.Module | None) -> Logits | None:
        # As for a model that needs an image. One that can't run at all fails on its first batch.
        with suppress(ValueError, TypeError, IndexError, AttributeError, RuntimeError):
            return self._trial.run(model, wrapper, None if wrapper is None else self.config.device)
        return None

    def began_as(self, checkpoint: str) -> bool:
        """Whether the checkpoint's run began with this model, as far as that is known."""
        record = ModelRecord.read(checkpoint)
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

    @contextmanager
    def saving(
        self, model: nn.Module, folder: Path, home: Path, *, wrapper: nn.Module | None, can_run: bool
    ) -> Iterator[None]:
        """Write the record, and the base into `home` if need be, and then let the block save the model.

        The record comes first, so that no model lacks it. Every rank must enter the block.
        """
        if wrapper is None and not (self._has_checked_base and is_peft_model(model)):  # it may be merged by now
            self.check_base(model, is_sharded=False)
        repair_config(model)
        logits = self._logits(model, wrapper) if can_run else None
        fingerprint = logits and Fingerprint(self._trial, logits, self._untrained)
        record, base = (
            ModelRecord.of(model, fingerprint, self._revision),
            home / BASE_FOLDER,
        )
        with failing_together(), writing_weights(folder):
            if self.config.should_save and self._base_problem and not base.is_dir():
                save_base(model, base)
                warn(f"The adapter's base is saved in {base}, as {self._base_problem}.")
            if self.config.should_save:
                (
                    record.with_own_base(base, folder, is_residual=init_changes_base(model))
                    if self._base_problem
                    else record
                ).write(folder)
        with writing_weights(folder):
            yield
            if self.config.should_save and self._base_problem:
                point_adapter_at(base, folder)
