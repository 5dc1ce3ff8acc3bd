"""The record that is saved with a model: how to load it again, and what it must then give."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, replace
from functools import partial
from pathlib import Path

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import BitsAndBytesConfig, PreTrainedConfig

from trl_ext.core import ModelInputs, Row, is_peft_model, stored_json, transformers_class_of, write_json
from trl_ext.errors import ModelError
from trl_ext.images import Vision
from trl_ext.model.fingerprint import Fingerprint, Logits, Trial, coarser, dtype_name
from trl_ext.model.processor import load_processor
from trl_ext.prepare import revealed

RECORD_FILE, RECORD_VERSION = "trl_ext_model.json", 1
# Loading sets these itself, or they don't change what the weights compute.
_NOT_OVERRIDDEN = re.compile(
    r"_.*|.*_token_id|vocab_size|use_cache|dtype|architectures|transformers_version|id2label|label2id|quantization_config|auto_map"
)


@dataclass(frozen=True)
class ModelRecord:
    architecture: str | None  # its class in transformers, or None for one that comes with the model
    config: Row
    dtype: str
    quantization: Row | None
    attention: str | None  # if it must be "eager"
    base: str | None  # what training started from: a name, or a path
    own_base: str | None  # the base as the run saved it, if it did, from the folder of this record
    revision: str | None
    fingerprint: Fingerprint | None  # None for a model that couldn't run outside a training step
    is_residual: bool = False  # `own_base` is what the adapter's init left of the base, and no model by itself
    is_base_local: bool | None = None  # None in an older record
    started_in: Sequence[str] = ()  # where the run's relative paths start: in full, and from the folder of this record

    @classmethod
    def of(cls, model: nn.Module, fingerprint: Fingerprint | None, revision: str | None = None) -> "ModelRecord":
        inner = model.get_base_model() if is_peft_model(model) else model
        kind = transformers_class_of(model)
        known = (each for each in kind.__mro__ if each.__module__.startswith("transformers.models."))
        config, quantization = inner.config, getattr(inner.config, "quantization_config", None)
        return cls(
            None
            if kind.__module__.startswith("transformers_modules")
            else getattr(next(known, None), "__name__", None),
            _settings_in(config),
            dtype_name(inner),
            quantization.to_dict() if isinstance(quantization, BitsAndBytesConfig) else None,
            "eager" if config.get_text_config()._attn_implementation == "eager" else None,
            config.name_or_path or None,
            None,
            revision,
            fingerprint,
        )

    @property
    def has_local_base(self) -> bool:
        """In an older record, any name counts as a path unless it is known to be a repository's."""
        if self.is_base_local is None and self.base:
            return not (re.fullmatch("[0-9a-f]{40}", self.revision or "") or commit_of(self.base, self.revision))
        return bool(self.is_base_local)

    def with_own_base(self, base: Path, folder: Path, *, is_residual: bool) -> "ModelRecord":
        return replace(self, own_base=Path(os.path.relpath(base, folder)).as_posix(), is_residual=is_residual)

    def write(self, folder: Path) -> None:
        document = {"format_version": RECORD_VERSION, **vars(self)}
        if found := self.fingerprint:
            untrained = found.untrained and found.untrained.to_dict()
            document["fingerprint"] = {
                "ids": found.trial.ids,
                "columns": found.trial.columns,
                "with_image": bool(found.trial.image),
                "trained": found.trained.to_dict(),
                "untrained": untrained,
            }
        write_json(folder / RECORD_FILE, document)

    @classmethod
    def read(cls, folder: str | Path) -> "ModelRecord | None":
        """Return the folder's record. A model that we didn't save, or saved before 0.2.0, has none."""
        if not Path(folder, RECORD_FILE).is_file():
            return None
        with stored_json(Path(folder, RECORD_FILE), RECORD_VERSION) as document:
            if found := document["fingerprint"]:
                untrained = found["untrained"] and Logits.from_dict(found["untrained"])
                image = partial(_after_an_image, folder, found["ids"]) if found.get("with_image") else None
                trial = Trial(found["ids"], found["columns"], image)
                document["fingerprint"] = Fingerprint(trial, Logits.from_dict(found["trained"]), untrained)
            document["base"] = document["base"] and revealed(document["base"])
            names = [spec.name for spec in fields(cls) if spec.name in document or spec.default is MISSING]
            return cls(**{name: document[name] for name in names})

    def loading_options(self) -> Row:
        """Return the arguments of TRL's `create_model_from_path` that give the recorded class and precision."""
        options = {
            "architecture": getattr(transformers, self.architecture or "", None),
            "dtype": self.dtype,
            "attn_implementation": self.attention,
            "quantization_config": self.quantization and BitsAndBytesConfig.from_dict(self.quantization),
        }
        return {name: value for name, value in options.items() if value}

    def overrides(self, base_config: PreTrainedConfig) -> Row:
        """Return the settings in which the trained model's config differed from its base's."""
        return _changed(self.config, _settings_in(base_config), base_config)

    def require_match(
        self, model: nn.Module, folder: str | Path, wrapper: nn.Module | None = None, device: torch.device | None = None
    ) -> None:
        """Raise unless the model gives what the trained one gave. One that is quantized otherwise can't."""
        if self.fingerprint is None or bool(self.quantization) != isinstance(
            getattr(model.config, "quantization_config", None), BitsAndBytesConfig
        ):
            return
        rounding = coarser(self.dtype, dtype_name(model))
        if mismatch := self.fingerprint.mismatch(self.fingerprint.trial.run(model, wrapper, device), rounding):
            fixes = [f"load it in {self.dtype}, as it was trained"] if rounding != "float32" else []
            if is_peft_model(model):
                fixes.append(
                    f"check that its base {self.own_base or self.base!r} and that base's options are as they were"
                )
            raise ModelError(
                f"{folder} doesn't reproduce the trained model: {mismatch}. To fix that, "
                f"{'; '.join([*fixes, 'copy the folder again if its files were changed'])}."
            )


def _after_an_image(folder: str | Path, ids: list[int]) -> ModelInputs:
    """The folder's own processor makes the inputs, so it is held to the record too."""
    return Vision(load_processor(str(folder))).after_a_plain_image(ids)


def _settings_in(config: PreTrainedConfig) -> Row:
    def kept(values: Row, owner: PreTrainedConfig) -> Row:
        parts = {name: getattr(owner, name, None) for name in owner.sub_configs}
        return {
            name: kept(value, parts[name]) if isinstance(parts.get(name), PreTrainedConfig) else value
            for name, value in values.items()
            if not _NOT_OVERRIDDEN.fullmatch(name)
        }

    return kept(json.loads(config.to_json_string(use_diff=False)), config)


def _changed(now: Row, before: Row, owner: PreTrainedConfig) -> Row:
    changed = {name: value for name, value in now.items() if name in before and value != before[name]}
    for name in changed.keys() & owner.sub_configs.keys():
        changed[name] = _changed(now[name], before[name], getattr(owner, name))
    return changed


def folder_of(name: str, revision: str | None = None, cache_dir: str | None = None) -> Path | None:
    """Return the folder that a model was loaded from, which for a Hub name is in the cache."""
    if Path(name).is_dir():
        return Path(name)
    with suppress(ValueError):  # not a repository's name
        # The snapshot is seldom whole, as loading a model fetches only some of its repository's files.
        if isinstance(config := try_to_load_from_cache(name, "config.json", cache_dir, revision), str):
            return Path(config).parent
    return None


def commit_of(name: str, revision: str | None, cache_dir: str | None = None) -> str | None:
    """Return the commit that a model from the Hub was last loaded at, which names its folder in the cache."""
    folder = None if Path(name).is_dir() else folder_of(name, revision, cache_dir)
    return folder.name if folder else None
