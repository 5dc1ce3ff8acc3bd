"""`Plan`: all that is decided about a run before its weights are loaded."""

import copy
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from markupsafe import escape
from peft import PeftConfig
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING
from trl import get_peft_config

from trl_ext.config import SFTConfig
from trl_ext.core import AnyDataset, ProcessingClass, Row, require_unused, tokenizer_of
from trl_ext.errors import Refusal, UsageError, usage_errors
from trl_ext.load import loadings_of, marked
from trl_ext.memory import Forecast, MemoryEstimate, ModelShape, Workload
from trl_ext.metrics import Metric, Task, leading_figure, likely_typos
from trl_ext.model import fit_adapter
from trl_ext.planning.choices import choice_lines
from trl_ext.planning.options import Choice, Options, Request
from trl_ext.prepare import Prepared, write_prepared
from trl_ext.replay import ReplayPlan
from trl_ext.report import Report, html_page, one_line, printable
from trl_ext.runs import ModelSource, configured_checkpoint

_CLASSES_LISTED = 50  # of the commonest, and of the rarest


@dataclass(eq=False, repr=False)
class Plan:
    """It shows itself when printed, or as the result of a notebook cell. `train(plan)` runs it."""

    options: Options
    source: ModelSource
    rows: dict[str, AnyDataset] = field(default_factory=dict)  # of each split, as they were read
    splits: dict[str, Prepared] = field(default_factory=dict)  # each has its `dataset` and its `report`
    reports: dict[str, Report] = field(default_factory=dict)  # also of a split that failed
    trained_splits: set[str] = field(default_factory=set)  # evaluation splits that still have trained rows
    failures: list[Refusal] = field(default_factory=list)
    tokenizer: ProcessingClass | None = None
    done: dict[Hashable, Prepared] = field(default_factory=dict)  # for the trainer, which then prepares nothing again
    replay: ReplayPlan | None = None
    task: Task | None = None  # the kind of its answers, unless the rows are plain text
    anew: Request | None = None  # to plan in this one's place, if the run whose choices this took is not resumed
    _as_planned: Row = field(default_factory=dict)
    _memory: MemoryEstimate | None = None

    @property
    def config(self) -> SFTConfig:
        return self.options.config

    @property
    def choices(self) -> list[Choice]:
        return copy.deepcopy(list(self.options.request.choices))

    def lines(self) -> list[str]:
        """Say what was chosen, how the answers are judged, and what is replayed."""
        fraction = self.config.replay_fraction
        replayed = self.replay.lines(is_on=fraction > 0) if self.replay and fraction is not None else ()
        return [*choice_lines(self.choices), *self._task_lines(), *replayed]

    def _task_lines(self) -> Iterator[str]:
        if not (task := self.task):
            return
        figure = leading_figure(task.kind, Metric.of(self.config.metric))
        yield f"The answers are taken as {task.description}, and judged by {figure}. --metric sets another kind."
        counts = [f"{one_line(name)} ({count:,})" for name, count in task.classes.items()]
        if (more := len(counts) - 2 * _CLASSES_LISTED) > 0:
            counts[_CLASSES_LISTED:-_CLASSES_LISTED] = [f"{more:,} more"]
        if counts:
            yield f"  {', '.join(counts)}"
        for name, near in likely_typos(task.classes):
            yield f"  Only one row has {one_line(name)!r}. If it means {one_line(near)!r}, correct it."

    def holds_out(self, split: str) -> bool:
        """Whether the plan has this evaluation split, and none of its rows is known to be trained."""
        overlaps = split in self.reports and "also_in_train" in self.reports[split].events
        return split in self.rows and split not in self.trained_splits and not overlaps

    def settle(self, options: Options) -> None:
        """Take the options that the choices gave, and remember their values for `require_unedited`."""
        self.options, self.source = options, self.source.with_args(options.config)
        self._as_planned = copy.deepcopy(self._config_values())

    def require_unedited(self) -> None:
        """The splits and the choices follow from the options, so a change to `config` alone would contradict them."""
        for name, value in self._config_values().items():
            if name not in self._as_planned or value != self._as_planned[name]:
                raise UsageError(
                    f"{name} was set on the plan's config, which is only for reading. Give it as an option instead: "
                    f"trl_ext.plan(model, data, {name}=...)."
                )

    def _config_values(self) -> Row:
        options = {spec.name for spec in fields(self.config) if spec.init}
        public = {name: value for name, value in vars(self.config).items() if not name.startswith("_")}
        return {name: value if name in options else None for name, value in public.items()}

    def forecast(self) -> Forecast:
        options, run, prepared = self.options, self.source.run, self.splits["train"]
        with usage_errors(f"Can't load the config of {run}: "):
            config = self.source.config
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        kind = next(filter(None, named), None) or MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
        if kind is None:
            raise UsageError(f"The config of {run} names no class of transformers under `architectures`. Add one.")
        dtype = self.source.loading_options.get("dtype") or "auto"
        if dtype == "auto":
            dtype = config.dtype or torch.float32
        if run.is_adapter:
            adapter = PeftConfig.from_pretrained(run.name, inference_mode=False)
        elif adapter := get_peft_config(options.model):
            checkpoint = configured_checkpoint(self.config)
            resumed = checkpoint.adapter_config if checkpoint else None
            adapter = fit_adapter(adapter, config, has_images=bool(prepared.vision), resumed=resumed).adapter
        shape = ModelShape(kind, config, getattr(torch, str(dtype).removeprefix("torch.")), adapter, options.bits)
        workload = Workload.of(prepared, self.config)
        if self.replay and self.config.replay_fraction:
            workload = self.replay.workload(workload, self.config, options.processes)
        with usage_errors():
            return Forecast(shape, tokenizer_of(self.tokenizer), prepared, self.config, options.hardware, workload)

    def estimate_memory(self, tflops: float | None = None) -> MemoryEstimate:
        forecast = self.forecast()
        with usage_errors(f"Can't predict the memory of {self.source.run}, which `train` measures before step 1: "):
            return forecast.estimate(tflops)

    @property
    def memory(self) -> MemoryEstimate:
        """The estimate for `memory_limit`, or else for the device. It takes seconds, so it is made when first read."""
        self.require_unedited()
        self._memory = self._memory or self.estimate_memory()
        return self._memory

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the prepared splits into a new folder, which any later run takes as its data."""
        self.require_unedited()
        require_unused(Path(folder))
        if not all(isinstance(split.dataset, Dataset) for split in self.splits.values()):
            raise UsageError("A stream is prepared as it is read, and can't be prepared ahead. Turn streaming off.")
        # The splits are stored under the names by which the same options will look for them.
        names = {"train": self.options.data.train_split, "eval": self.options.data.test_split}
        if "test" in self.splits:
            names |= {"eval": "validation", "test": "test"}
        for role, split in self.splits.items():  # for `evaluate`, on a run that trains on the folder
            marked(split.dataset, loadings_of(self.rows[role]))
        write_prepared(Path(folder), {names[role]: split for role, split in self.splits.items()})

    def _summary(self) -> str:
        try:
            memory = str(self.memory)
        except Refusal as error:
            memory = str(error)
        return printable("\n".join([*self.lines(), memory]))

    def __repr__(self) -> str:
        return "\n".join([*map(str, self.reports.values()), self._summary()])

    def _repr_html_(self) -> str:
        return f"{html_page(self.reports.values(), standalone=False)}<pre>{escape(self._summary())}</pre>"
