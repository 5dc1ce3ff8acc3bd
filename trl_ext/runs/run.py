"""`Run`: a run's folder, one of its checkpoints, or an export."""

import glob
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import yaml
from accelerate import PartialState
from huggingface_hub import ResolvedRevision, snapshot_download
from peft import PeftModel
from safetensors import SafetensorError
from torch import nn
from transformers import AutoProcessor, AutoTokenizer, PreTrainedModel
from transformers.utils import find_adapter_config_file, resolve_revision
from trl.trainer.utils import create_model_from_path

from trl_ext import legacy
from trl_ext.answering import PromptForm, RowLosses, formats_in
from trl_ext.core import (
    Identity,
    ProcessingClass,
    Row,
    Settings,
    Tokenizer,
    stored_json,
    write_bytes,
    write_json,
    write_text,
)
from trl_ext.errors import ModelError
from trl_ext.metrics import Task
from trl_ext.model import (
    ADAPTER_FILE,
    ModelRecord,
    all_stop_ids,
    keep_4bit_weights_trainable,
    load_adapter,
    restore_weights,
    stored_adapter,
)
from trl_ext.prepare import revealed
from trl_ext.render import Renderer
from trl_ext.report import REPORT_FILE, Report, in_a_frame, report_document
from trl_ext.runs.folder import RunFolder
from trl_ext.runs.held_out import HELD_OUT_FILE, HeldOut
from trl_ext.runs.private_files import find_private, keep_private

STATE_FILE, STATE_VERSION = "trl_ext_state.json", 1
RECIPE_FILE = "trl_ext_config.yaml"
LOSSES_FILE = "_trl_ext_losses"
BASE_FOLDER = "trl_ext_base"
_PAGE_FILE = "_report.html"  # it quotes rows, and a stock `push_to_hub` leaves out what starts with an underscore
_DATA_OPTIONS = ("dataset_", "datasets", "eval_dataset_name", "test_split_size", "streaming")
_READING_OPTIONS = ("dataset_columns", "prompt", "answer", "system", "reasoning", "image_folder")
_NOT_OF_AN_ADAPTER = ["*/*", "model*.safetensors", "pytorch_model*", "*.gguf", "*.pt", "*.pth"]
_BUILDERS = ("json", "csv", "parquet", "text", "arrow")  # a mixture's entry with such a `path` names its files itself


class Run(RunFolder):
    """It is a path too, so `evaluate`, `export` and `from_pretrained` take it. `str(run)` is its folder.

    Any model's name makes a `Run`. One that we didn't save has no record, state or recipe.
    """

    _is_on_hub = False

    @classmethod
    def of_model(cls, name: str | os.PathLike[str], **loading: Any) -> Self:
        """Open a model that may be on the Hub. An adapter there is fetched, and its `folder` is in the cache."""
        run = cls(name)
        if run.folder.exists():
            return run
        where = {key: loading[key] for key in ("revision", "token", "cache_dir") if key in loading}
        where["revision"] = resolve_revision(run.name, **where)
        if not isinstance(where["revision"], ResolvedRevision):  # neither the Hub nor the cache knows the name
            return run
        with suppress(OSError, ValueError):  # loading it says what is wrong
            if find_adapter_config_file(run.name, **where):
                fetched = cls(snapshot_download(run.name, ignore_patterns=_NOT_OF_AN_ADAPTER, **where))
                if fetched.is_adapter:
                    run.folder, run._is_on_hub = fetched.folder, True
        return run

    def __repr__(self) -> str:
        return f"Run({self.name!r})"

    def _repr_html_(self) -> str | None:
        return in_a_frame(self.page.read_text(encoding="utf-8")) if self.page.is_file() else None

    # What the run stored

    @cached_property
    def record(self) -> ModelRecord | None:
        return ModelRecord.read(self.folder)

    @property
    def state(self) -> Row:
        """Return what resuming needs. An old one may hold only the data's identity."""
        if not self._has(STATE_FILE):
            return {}
        with stored_json(self.folder / STATE_FILE, STATE_VERSION) as state:
            return state | {name: state[name] for name in ("identity", "stream_position")}  # raises if it lacks one

    @property
    def identity(self) -> Identity:
        """Return what decided the batches: the data's digest, the tokenizer's, and the data options."""
        return legacy.with_later_options(self.state.get("identity", {}))

    @property
    def data_options(self) -> Identity:
        return legacy.with_eval_fraction(self.identity, self.recipe)

    def settings(self, defaults: Settings, given: Collection[str] = ()) -> Settings:
        """Give the data options that aren't `given` the values that they had in the run."""
        names = {spec.name for spec in fields(Settings)}.difference(given)
        return replace(defaults, **{name: value for name, value in self.data_options.items() if name in names})

    @property
    def optimizer_options(self) -> Row:
        return self.state.get("options") or legacy.optimizer_options(self.folder)

    @property
    def recipe(self) -> Row:
        """Return the options that repeat the run, if `train` made it."""
        file = self.home.folder / RECIPE_FILE
        return yaml.safe_load(file.read_bytes()) or {} if file.is_file() else {}

    @property
    def recipe_from_here(self) -> Row:
        """Return the recipe with paths that lead from the working directory. An unfinished run's names its folder."""
        home = self.home
        saved = home if home.is_complete else home.checkpoint_to_resume()
        recipe = (saved or home)._with_paths_located(self.recipe)
        return recipe | {"output_dir": home.name} if saved and home.is_unfinished else recipe

    @property
    def readings(self) -> list[Row]:
        """Return the options that said what the data's columns mean, for each entry of a mixture that had its own."""
        of_recipe = {name: value for name, value in self.recipe.items() if name in _READING_OPTIONS}
        return list(map(self._with_paths_located, self.state.get("readings") or ([of_recipe] if of_recipe else [])))

    @property
    def prompt_form(self) -> PromptForm:
        """An earlier release stored none. Its data report shows whether the rows may have been plain text."""
        if stored := self.state.get("prompt_form"):
            return PromptForm(**stored)
        file = self.home.folder / REPORT_FILE
        report = json.loads(file.read_bytes())["splits"].get("train", {}) if file.is_file() else {}
        formats = formats_in(report.get("columns") or {})
        may_be_plain = "prompt/completion" in formats and not self.data_options.get("prompt_as_chat")
        return PromptForm(formats, "text" in formats or self.state.get("stop_tokens") == [], is_known=not may_be_plain)

    @property
    def chat_template_kwargs(self) -> Row:
        """Return the template's options that all chats were trained with."""
        return self.state.get("chat_template_kwargs") or {}

    @property
    def replay_samples(self) -> bytes | None:
        """Return the starting model's samples, unless they are neither in the run's folder nor in the cache."""
        key = self.state.get("replay_samples")
        return find_private(self, "replay", key) if key else None

    @property
    def task(self) -> Task | None:
        """Return the kind of the run's answers. Earlier releases stored none, and plain text has none."""
        return Task(**stored) if (stored := self.state.get("task")) else None

    @property
    def row_losses(self) -> RowLosses:
        """Return each trained answer's loss during the run. They are neither pushed nor exported."""
        return RowLosses.from_bytes((self.folder / LOSSES_FILE).read_bytes() if self._has(LOSSES_FILE) else None)

    @property
    def held_out(self) -> HeldOut | None:
        return HeldOut.read(self.folder)

    @property
    def adapter_config(self) -> Row:
        return stored_adapter(self.folder)

    @property
    def page(self) -> Path:
        return self.folder / _PAGE_FILE

    def data_to_evaluate(self, *, for_another_split: bool = False) -> Row:
        """Return the recipe's options that name the data, unless the held-out rows are at hand without that."""
        recipe, held_out = self.recipe, self.held_out
        if not for_another_split and held_out and held_out.cached_rows() is not None:
            return {}
        named = {
            name: value for name, value in recipe.items() if name.startswith(_DATA_OPTIONS) or name in _READING_OPTIONS
        }
        names_data = named.keys() & {"dataset_name", "datasets", "eval_dataset_name"}
        return self._with_paths_located(named) if names_data else {}

    def located(self, name: str) -> str:
        """Return a path or a glob that the run stored, as it leads from the working directory. Other names stay.

        It starts where the run was started, or else where that folder is now if it was moved with the run.
        """
        name, here = revealed(name) or name, self.folder.resolve()
        starts = [Path(os.path.normpath(here / start)) for start in (self.record.started_in if self.record else ())]
        if not starts and (output_dir := self.recipe.get("output_dir")):  # of an older run, only this shows it
            starts = [folder for folder in here.parents if here.is_relative_to(folder / output_dir)]
        for start in starts if name else ():
            if os.path.exists(start / name) or any(glob.iglob(name, root_dir=start, recursive=True)):
                return name if start == Path.cwd() else str(start / name)
        return name

    def _with_paths_located(self, options: Row) -> Row:
        def located(value: Any) -> Any:
            if isinstance(value, dict):
                return {split: located(files) for split, files in value.items()}
            return list(map(located, value)) if isinstance(value, list) else self.located(value)

        names = [
            "dataset_name",
            "eval_dataset_name",
            "image_folder",
            "path",
            "model_name_or_path",
            "chat_template_path",
        ]
        if options.get("path") in _BUILDERS:
            names = ["data_dir" if options.get("data_dir") else "data_files"]
        found = {name: located(options[name]) for name in names if options.get(name)}
        if options.get("datasets"):
            found["datasets"] = list(map(self._with_paths_located, options["datasets"]))
        return options | found

    def stop_ids(self, model: PreTrainedModel, tokenizer: Tokenizer) -> list[int]:
        """Return the tokens that ended the run's trained turns, then those on which the model stopped already."""
        stops = self.state.get("stop_tokens")
        if stops is None:
            stops = legacy.stop_tokens(run.folder / REPORT_FILE for run in (self, self.home))
        if not stops and self.folder.is_dir():
            stops = Renderer(tokenizer, Settings()).stops
        return all_stop_ids(stops or (), model, tokenizer)

    # The model

    @property
    def is_adapter(self) -> bool:
        """Whether the folder holds an adapter. One that also has weights counts as those, as in TRL."""
        return self._has(ADAPTER_FILE) and not self._has("config.json")

    @property
    def has_model(self) -> bool:
        return self._has(ADAPTER_FILE) or self._has("config.json")

    @property
    def base(self) -> str:
        """Return the model that an adapter is for, or this one's name if it is no adapter."""
        if not self.is_adapter:
            return self.name
        if self.record and self.record.own_base and (own := self.folder / self.record.own_base).is_dir():
            return str(own.resolve())
        # A pushed adapter names no local base, and its record has an alias for it.
        return self.located(self.adapter_config.get("base_model_name_or_path") or self._recorded_base or "")

    @property
    def _recorded_base(self) -> str | None:
        return self.record.base if self.record else None

    def base_options(self, options: Row) -> Row:
        """Return `options` for loading `base`, which for an adapter is at the revision that it was trained on."""
        # With an adapter's Hub name, a given revision is the adapter's own.
        if not self.is_adapter or not (self._is_on_hub or options.get("revision") in (None, "main")):
            return options
        adapter = self.adapter_config
        is_recorded = self._recorded_base == adapter.get("base_model_name_or_path")  # the user may have corrected it
        return options | {"revision": self.record.revision if self.record and is_recorded else adapter.get("revision")}

    @property
    def trained_from(self) -> str | None:
        """Return the model as it was before the run, if that is known."""
        if self.is_adapter and not (self.record and self.record.is_residual):
            return self.base
        return self.located(self._recorded_base or self.recipe.get("model_name_or_path") or "") or None

    @property
    def tokenizer_source(self) -> str:
        """An adapter that was saved without a tokenizer has its base's."""
        if not self._has("tokenizer_config.json"):
            return self.base
        return str(self.folder) if self._is_on_hub else self.name

    def load_processing_class(self, **options: Any) -> ProcessingClass:
        source = self.tokenizer_source
        if any(Path(source, file).is_file() for file in ("processor_config.json", "preprocessor_config.json")):
            with suppress(ImportError):  # text needs no torchvision
                return AutoProcessor.from_pretrained(source, **options)
        return AutoTokenizer.from_pretrained(source, **options)

    def load_model(
        self, *, is_trainable: bool = False, base: str | None = None, **options: Any
    ) -> PreTrainedModel | PeftModel:
        """Load the model, or the adapter on its base, as the record says. Raise unless it is the one that was trained.

        `options` are for the weights' `from_pretrained`, and go before the record's. `base` replaces an adapter's own.
        """
        record = self.record
        if record and not self._has("tokenizer_config.json"):
            raise ModelError(f"{self} was not saved to the end: it has no tokenizer. Use the run's last checkpoint.")
        options = (record.loading_options() if record else {}) | options
        with self._reading_weights():
            if self.is_adapter:
                options = options if base else self.base_options(options)
                model = load_adapter(str(self.folder), base or self.base, record, options, is_trainable=is_trainable)
            else:
                model = create_model_from_path(self.name, **options)
        keep_4bit_weights_trainable(model)
        if record:
            record.require_match(model, self.name)
        is_left_on_the_host = "device_map" not in options and PartialState().device.type == "mps"  # as TRL does
        return model.to("mps") if is_left_on_the_host else model

    def restore(self, model: nn.Module, load_as_stock: Callable[[], None]) -> None:
        """Put a checkpoint's weights into the model in memory, and hold that to the record."""
        with self._reading_weights():
            restore_weights(model, self.folder, load_as_stock)
        if self.record:
            self.record.require_match(model, self.name)

    @contextmanager
    def _reading_weights(self) -> Iterator[None]:
        try:
            yield
        except (SafetensorError, OSError) as error:
            if not self._has(STATE_FILE):  # no run of ours, so the library's own words say more
                raise
            raise ModelError(
                f"{self} is damaged, or was not saved to the end: {error} Use the run's last complete checkpoint."
            ) from error

    # Writing

    def write_recipe(self, recipe: Row) -> None:
        write_text(self.folder / RECIPE_FILE, yaml.safe_dump(recipe, allow_unicode=True))

    def write_reports(self, reports: Mapping[str, Report]) -> None:
        write_json(self.folder / REPORT_FILE, report_document(reports))

    def write_state(self, state: Row, held_out: HeldOut | None, replay_samples: bytes | None = None) -> None:
        if replay_samples:
            state = state | {"replay_samples": keep_private(self, "replay", replay_samples)}
        write_json(self.folder / STATE_FILE, {"format_version": STATE_VERSION} | state)
        if held_out:
            held_out.write(self.folder)

    def write_row_losses(self, losses: RowLosses) -> None:
        with suppress(OSError):  # the model must be saved, and its rows can be ranked without them
            write_bytes(self.folder / LOSSES_FILE, losses.to_bytes())

    def write_record(self, record: ModelRecord) -> None:
        record.write(self.folder)
        self.record = record

    def write_page(self, html: str) -> None:
        write_text(self.page, html)

    def copy_state_to(self, export: "Run") -> None:
        """Give an export what `evaluate` needs."""
        for name in filter(self._has, (STATE_FILE, HELD_OUT_FILE)):
            shutil.copyfile(self.folder / name, export.folder / name)
