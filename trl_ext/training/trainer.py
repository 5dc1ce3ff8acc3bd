"""`SFTTrainer`: TRL's, on our data path. The only module that touches TRL's private methods."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch
import trl
from datasets import Dataset, IterableDataset
from torch.utils.data import DataLoader, SequentialSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from trl_ext.errors import DataError, warn
from trl_ext.pipeline import Identity, Job, Prepared, PreparedStream, Stream, StreamRows, count_steps
from trl_ext.report import REPORT_FILE, Report, ViewableReport, enforce, report_document
from trl_ext.support import failing_together, on_any_rank, write_json
from trl_ext.tokenizer import tokenizer_of
from trl_ext.training import batch_guard, resume
from trl_ext.training.attention import per_document_attention
from trl_ext.training.probe import Probe
from trl_ext.training.stopping import stop_ids, warn_if_generation_runs_on
from trl_ext.training.trl_arguments import Handover, as_sft_config

# The private methods that we override or call, and the arguments that they must start with.
_SEAMS = {
    "_prepare_dataset": ["dataset", "processing_class", "args", "packing", "formatting_func", "dataset_name"],
    "_get_dataloader": ["dataset", "description", "batch_size", "sampler_fn", "is_training"],
    "_get_train_sampler": ["train_dataset"],
    "_save_checkpoint": ["model", "trial"],
    "_get_output_dir": ["trial"],
    "_get_collator_with_removed_columns": ["data_collator"],
    "_remove_unused_columns": ["dataset"],
    "_set_signature_columns_if_needed": [],
    "_prepare_inputs": ["inputs"],
}


def _moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"trl_ext can't train safely with trl {trl.__version__} and this transformers: {what}. Upgrade trl_ext, or "
        "install the versions in its constraints.txt."
    )


def check_seams(base: type) -> None:
    for name, expected in _SEAMS.items():
        method = getattr(base, name, None)
        if method is None or list(inspect.signature(method).parameters)[1 : len(expected) + 1] != expected:
            raise _moved(f"SFTTrainer.{name} is gone or takes other arguments")


class SFTTrainer(trl.SFTTrainer):
    """`trl.SFTTrainer` with the same arguments. `data_reports` maps each split's name to its report."""

    data_collator: Any

    @wraps(trl.SFTTrainer.__init__, assigned=())  # type: ignore[misc]  # for its signature
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_seams(trl.SFTTrainer)
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        config = given["args"] = as_sft_config(given.get("args"), given["model"])
        self.data_reports: dict[str, Report] = {}
        self._train_prepared: Prepared | None = None
        self._prepared_datasets: WeakSet[Any] = WeakSet()
        self._unprepared_identity = lru_cache(1)(resume.unprepared_identity)
        self._watchdog = batch_guard.Watchdog()
        self._probed = self._attends_per_document = False
        self._handover = Handover(config, given.get("train_dataset"), given.get("data_collator"))
        given |= {"train_dataset": self._handover.train_dataset, "data_collator": self._handover.collator}
        stops_before = (
            None if isinstance(given["model"], str) else stop_ids(getattr(given["model"], "generation_config", None))
        )

        with self._handover.config_for_trl():
            super().__init__(**given)

        if self._handover.skips_preparation:
            self.data_collator = self._handover.late_collator(self.processing_class) or self.data_collator
        elif self._train_prepared is None or self.train_dataset is not self._train_prepared.dataset:
            raise _moved("it no longer takes its training data from _prepare_dataset")
        else:
            count_steps(self._train_prepared, self.args)
            warn_if_generation_runs_on(
                self.model, tokenizer_of(self.processing_class), self.data_reports["train"], stops_before
            )
        self._check_collated("train", self.train_dataset)
        self._check_collated_eval(self.eval_dataset)
        self._save_reports(self.args)
        # A sharded model can only run once it is wrapped, so it is probed at its first step.
        if not self.is_deepspeed_enabled and not self.is_fsdp_enabled and self._is_packed(self.train_dataset):
            self._probe(self.model)

    # Preparing and guarding

    def _prepare_dataset(
        self,
        dataset: Dataset | IterableDataset,
        processing_class: Any,
        args: Any,
        packing: bool,
        formatting_func: Callable[[dict[str, Any]], str] | None,
        dataset_name: str,
    ) -> Dataset | IterableDataset:
        if dataset in self._prepared_datasets:  # `evaluate` sends each set of a dict through here twice
            return dataset
        is_train = self._train_prepared is None
        split = "train" if is_train else _eval_name(dataset_name)
        settings = self._handover.settings
        if is_train:
            dataset = self._handover.original_train_dataset
        else:
            settings = settings.for_evaluation(args.eval_packing)
        job = Job(
            dataset,
            processing_class,
            settings,
            split,
            formatting_func=formatting_func,
            keep_columns=self._columns_to_keep(dataset, args),
        )
        self.data_reports[split] = job.report
        try:
            prepared = job.run_on_every_rank()
        except DataError:
            if job.report.failure:
                self._save_reports(args)
            raise
        self._train_prepared = self._train_prepared or prepared
        self._prepared_datasets.add(prepared.dataset)
        return prepared.dataset

    def _columns_to_keep(self, dataset: Any, args: Any) -> list[str]:
        """The user's other columns, where the trainer would hand them on to the collator."""
        if not args.remove_unused_columns:
            return getattr(dataset, "column_names", None) or list(next(iter(dataset), {}))
        if type(self)._set_signature_columns_if_needed is trl.SFTTrainer._set_signature_columns_if_needed:
            return []
        return getattr(dataset, "column_names", None) or []  # a subclass has its own list, and drops the rest later

    def _check_collated(self, split: str, dataset: Any) -> None:
        if not self._handover.labels_come_late:
            return
        report = ViewableReport(split, "sample", loss_on="what the collator labels")
        self.data_reports.setdefault(split, report)
        collate = self.data_collator
        if isinstance(dataset, Dataset):
            dataset = self._remove_unused_columns(dataset)
        else:
            collate = self._get_collator_with_removed_columns(collate)
        rows = batch_guard.SAMPLE_ROWS_WITH_IMAGES if self._handover.has_images else batch_guard.SAMPLE_ROWS
        with failing_together():
            batch_guard.sample_batches(dataset, collate, self.args.per_device_train_batch_size, rows, report)
            enforce(report, self._handover.settings, more_to_come=bool(report.notes))
        if report.rows_masked:
            warn(f"{report.rows_masked} of {report.rows_in} sampled {split} rows have no label once collated.")

    def _check_collated_eval(self, datasets: Any) -> None:
        for name, dataset in (datasets if isinstance(datasets, dict) else {"eval": datasets}).items():
            if dataset is not None and not isinstance(dataset, str):
                self._check_collated(_eval_name(name), dataset)

    def _save_reports(self, args: Any) -> None:
        if args.should_save:
            write_json(Path(args.output_dir) / REPORT_FILE, report_document(self.data_reports))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        # A stream may fail on one rank alone, and the others would wait for it in the next collective.
        with failing_together():
            batches = [batch for _, batch in zip(range(num_batches), epoch_iterator, strict=False)]
        if self._handover.labels_come_late or self._handover.settings.packing_strategy != "wrapped":
            self._watchdog.observe(batches, self.state.global_step + 1, self.data_reports.get("train"))
        return super().get_batch_samples(iter(batches), num_batches, device)

    def evaluate(self, eval_dataset: Any = None, *args: Any, **kwargs: Any) -> dict[str, float]:
        if self._handover.skips_preparation:
            self._check_collated_eval(eval_dataset)
        metrics = super().evaluate(eval_dataset, *args, **kwargs)
        self._save_reports(self.args)
        return metrics

    # Loading

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(train_dataset)
        if sampler is not None and self._handover.settings.keeps_order:
            return SequentialSampler(self.train_dataset if train_dataset is None else train_dataset)
        if type(sampler) is LengthGroupedSampler:
            return resume.SeededLengthSampler(sampler, resume.data_seed(self.args), lambda: self.state.epoch)
        return sampler

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Any = None,
        is_training: bool = False,
        **kwargs: Any,
    ) -> DataLoader:
        if isinstance(dataset, PreparedStream):
            # No loader workers: each would hold its own open packs and its own count for the guard.
            rows = StreamRows(dataset.stream, endless=is_training)
            collate = self._get_collator_with_removed_columns(self.data_collator)
            self.accelerator.dataloader_config.dispatch_batches = False
            return self.accelerator.prepare(
                DataLoader(rows, batch_size, collate_fn=collate, pin_memory=self.args.dataloader_pin_memory)
            )
        if (
            is_training
            and isinstance(dataset, Dataset)
            and self.args.world_size > 1
            and not self.args.dataloader_drop_last
        ):
            repeated = -len(dataset) % (batch_size * self.args.world_size)
            if repeated and self.accelerator.even_batches:
                unit = "packs" if self._handover.settings.packing else "examples"
                note = f"The last batch of each epoch is filled by repeating {repeated} of the {len(dataset):,} {unit}."
                self.data_reports["train"].note(note)
                warn(f"{note} dataloader_drop_last=True skips that batch instead.")
        return super()._get_dataloader(dataset, description, batch_size, sampler_fn, is_training, **kwargs)

    # Resuming

    @property
    def _stream(self) -> Stream | None:
        return self.train_dataset.stream if isinstance(self.train_dataset, PreparedStream) else None

    def _run_identity(self) -> Identity:
        if self._train_prepared and self.train_dataset is self._train_prepared.dataset:
            data = self._train_prepared._identity()
        else:
            data = self._unprepared_identity(self.train_dataset)
        return resume.run_identity(data, self.args, isinstance(self.train_dataset, IterableDataset))

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with failing_together():
            if resume_from_checkpoint is True:
                resume_from_checkpoint = resume.last_complete_checkpoint(self.args.output_dir)
            if resume_from_checkpoint and not self.args.ignore_data_skip:
                resume.check_state(Path(resume_from_checkpoint), self._run_identity(), self._stream)
        try:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._save_reports(self.args)  # a stream's report grows as it is read

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.args.should_save:  # first, so that no complete checkpoint lacks it
            checkpoint = Path(self._get_output_dir(trial)) / f"checkpoint-{self.state.global_step}"
            resume.save_state(checkpoint, self._run_identity(), self._stream)
        self._save_reports(self.args)
        super()._save_checkpoint(model, trial)

    # Packed steps

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with self._attention_for(model, inputs):  # around backward too, which recomputes checkpointed layers
            return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        with self._attention_for(model, inputs):
            return super().prediction_step(model, inputs, *args, **kwargs)

    def _attention_for(self, model: Any, inputs: dict[str, Any]) -> AbstractContextManager[None]:
        if "cu_seq_lens_q" not in inputs:
            return nullcontext()
        self._probe(model)
        return per_document_attention(self.model.config) if self._attends_per_document else nullcontext()

    def _is_packed(self, dataset: Any) -> bool:
        return "seq_lengths" in (getattr(dataset, "column_names", None) or ())

    def _probe(self, model: Any) -> None:
        if self._probed or not isinstance(self.data_collator, DataCollatorForLanguageModeling):
            return
        config = self.model.config
        probe = Probe(
            model,
            config,
            tokenizer_of(self.processing_class),
            lambda rows: self._prepare_inputs(self.data_collator(rows)),
        )
        parallelism = self.accelerator.parallelism_config
        splits_sequences = parallelism is not None and (parallelism.cp_enabled or parallelism.sp_enabled)
        is_wanted = getattr(self.args, "per_document_attention", True) and (
            self._is_packed(self.train_dataset) or self.args.eval_packing
        )
        with self.accelerator.autocast():
            if is_wanted and config.get_text_config()._attn_implementation == "sdpa":
                if self.args.torch_compile or splits_sequences:
                    problem: str | None = "it doesn't work with torch_compile or sequence parallelism"
                else:
                    dtypes = {parameter.dtype for parameter in self.model.parameters()}
                    is_half = self.accelerator.mixed_precision != "no" or bool(dtypes & {torch.float16, torch.bfloat16})
                    problem = probe.attention_problem(half_precision=is_half)
                self._attends_per_document = not on_any_rank(problem is not None)
                if not self._attends_per_document:
                    warn(f"Packed steps use the slower dense mask, not per-document attention: {problem}.")
            if getattr(self.args, "check_packing_isolation", True) and not splits_sequences:
                leaks = probe.leaks(per_document=self._attends_per_document)
                if on_any_rank(leaks):
                    raise ValueError(
                        f"With packing, {type(self.model).__name__} lets the documents of a pack see each other: "
                        "changing one moved the outputs of the next. Set packing=False (and padding_free=False), or "
                        "accept the leak with packing_strategy='wrapped' or check_packing_isolation=False."
                    )
        self._probed = True


def _eval_name(name: str) -> str:
    return "eval_train" if name == "train" else name
